"""Request records, their summary statistics, stored formats and reports."""
