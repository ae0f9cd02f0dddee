"""Encoders: embeddings, reranking and classification."""
