"""The endpoints of Text Embeddings Inference, with its fields, defaults and errors."""

from headway.api.endpoint import Endpoint
from headway.api.tei import embed, scores, tokens
from headway.api.tei.dispatch import by_shape
from headway.api.tei.info import info
from headway.api.tei.wire import tei_error

ENDPOINTS = [
    Endpoint("POST", "/embed", embed.embed, tei_error, embed.EmbedRequest),
    Endpoint("POST", "/embed_all", embed.embed_all, tei_error, embed.InputsRequest),
    Endpoint("POST", "/embed_sparse", embed.embed_sparse, tei_error, embed.InputsRequest),
    Endpoint("POST", "/similarity", embed.similarity, tei_error, embed.SimilarityRequest),
    Endpoint("POST", "/rerank", scores.rerank, tei_error, scores.RerankRequest),
    Endpoint("POST", "/predict", scores.predict, tei_error, scores.PredictRequest),
    Endpoint("POST", "/tokenize", tokens.tokenize, tei_error, tokens.TokenizeRequest),
    Endpoint("POST", "/decode", tokens.decode, tei_error, tokens.DecodeRequest),
    Endpoint("GET", "/info", info, tei_error),
    Endpoint("POST", "/", by_shape, tei_error, embed.EmbedRequest),
    Endpoint("POST", "/invocations", by_shape, tei_error, embed.EmbedRequest),
]
