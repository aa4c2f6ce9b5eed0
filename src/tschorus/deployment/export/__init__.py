"""Export of fitted models to formats that run without tschorus."""
