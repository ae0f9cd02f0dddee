"""The routes of Text Embeddings Inference, with its fields, defaults and errors."""

from headway.api.routes import Route
from headway.api.tei import embed, scores, tokens
from headway.api.tei.dispatch import by_shape
from headway.api.tei.info import info
from headway.api.tei.wire import tei_error

ROUTES = [
    Route("POST", "/embed", embed.embed, tei_error, embed.EmbedRequest),
    Route("POST", "/embed_all", embed.embed_all, tei_error, embed.InputsRequest),
    Route("POST", "/embed_sparse", embed.embed_sparse, tei_error, embed.InputsRequest),
    Route("POST", "/similarity", embed.similarity, tei_error, embed.SimilarityRequest),
    Route("POST", "/rerank", scores.rerank, tei_error, scores.RerankRequest),
    Route("POST", "/predict", scores.predict, tei_error, scores.PredictRequest),
    Route("POST", "/tokenize", tokens.tokenize, tei_error, tokens.TokenizeRequest),
    Route("POST", "/decode", tokens.decode, tei_error, tokens.DecodeRequest),
    Route("GET", "/info", info, tei_error),
    Route("POST", "/", by_shape, tei_error, embed.EmbedRequest),
    Route("POST", "/invocations", by_shape, tei_error, embed.EmbedRequest),
]
