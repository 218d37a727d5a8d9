"""One reader for each kind of file. `files` and `data` choose among them."""
