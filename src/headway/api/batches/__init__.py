"""OpenAI's Batch API, and the files that it reads and writes."""

from headway.api.batches import files, jobs
from headway.api.endpoint import Endpoint
from headway.api.openai.errors import openai_error

ENDPOINTS = [
    Endpoint("POST", "/v1/batches", jobs.create_batch, openai_error, jobs.BatchRequest),
    Endpoint("GET", "/v1/batches", jobs.list_batches, openai_error),
    Endpoint("GET", "/v1/batches/{batch_id}", jobs.retrieve_batch, openai_error),
    Endpoint("POST", "/v1/batches/{batch_id}/cancel", jobs.cancel_batch, openai_error),
    Endpoint("POST", "/v1/files", files.create_file, openai_error),
    Endpoint("GET", "/v1/files", files.list_files, openai_error),
    Endpoint("GET", "/v1/files/{file_id}", files.retrieve_file, openai_error),
    Endpoint("DELETE", "/v1/files/{file_id}", files.delete_file, openai_error),
    Endpoint("GET", "/v1/files/{file_id}/content", files.download_file, openai_error),
]
