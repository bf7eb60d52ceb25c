"""The `crosscheck` command, which joins the harness to the reports. Nothing here is public."""
