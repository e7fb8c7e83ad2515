"""Images, arrays and tables to one data set; splits; preprocessing."""
