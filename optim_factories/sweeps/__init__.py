"""Many runs of the bundled job: planning them, running them, and comparing any runs."""
