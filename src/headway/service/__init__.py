"""The one pipeline that HTTP, batch jobs and `Engine` all call. It knows no transport."""
