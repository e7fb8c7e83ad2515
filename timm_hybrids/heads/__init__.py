"""Linear heads on the table of features: the ridge solver, and the choice among views."""
