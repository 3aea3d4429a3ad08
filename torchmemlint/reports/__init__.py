"""One module a format; `formats.render` picks among them."""
