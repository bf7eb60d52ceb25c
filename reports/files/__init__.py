"""The files of a report: HTML, Markdown, CSV and JUnit."""
