"""From a finding to a bug report: finds the op, shrinks the case, and writes a script that fails."""
