"""One file a command. Each imports what it needs only when it runs, since torch alone takes seconds."""
