"""Images, audio and video: from what a request names to embeddings for the decoder."""
