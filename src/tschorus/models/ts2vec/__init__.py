"""TS2Vec: an encoder trained on the user's series, for embedding, classification, forecasting and detection."""
