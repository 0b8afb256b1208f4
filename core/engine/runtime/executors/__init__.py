"""Where the workers run: in this process, or in processes of their own."""
