"""The public functions, each of which joins the packages below it."""
