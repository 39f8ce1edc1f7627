"""Tables whose cells are text, as people save them: delimited files and spreadsheets."""
