"""Running a user's function under a watcher, and again with a better plan until it goes through."""
