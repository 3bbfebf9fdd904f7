"""The flags that commands share, and the objects that they are turned into."""
