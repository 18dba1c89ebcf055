import pytest

from support.chat_formats import create_chat_checkpoint, create_sentencepiece_checkpoint
from support.frontend import start_frontend


@pytest.fixture
async def frontend():
    async with start_frontend() as fixture:
        yield fixture


@pytest.fixture
async def openai_client(frontend):
    async with frontend.create_openai_client() as client:
        yield client


@pytest.fixture(scope="session")
def chat_checkpoints(tmp_path_factory):
    """Model directories by chat format."""
    parent_directory = tmp_path_factory.mktemp("formats")
    checkpoints = {
        chat_format: create_chat_checkpoint(chat_format, parent_directory)
        for chat_format in ("qwen", "llama", "harmony")
    }
    return checkpoints | {"sentencepiece": create_sentencepiece_checkpoint(parent_directory)}
