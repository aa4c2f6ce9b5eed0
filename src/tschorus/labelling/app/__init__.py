"""The local labelling page of `tschorus label`: its data, its label table, its model and its server."""
