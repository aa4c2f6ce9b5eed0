"""ChorusTIC: in-context classification with a pretrained transformer."""
