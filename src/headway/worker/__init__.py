"""The worker joins the scheduler to the runners, in a process of its own."""
