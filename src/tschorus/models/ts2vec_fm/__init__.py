"""TS2Vec-FM: a pretrained, frozen convolutional encoder, as a transformer and as a classifier."""
