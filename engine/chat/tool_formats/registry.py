"""The registry of tool-call formats. A template gets the first format that parses the calls it renders."""

from rlctl.engine.chat.tool_formats import gemma, glm, harmony, hermes, llama, mistral, olmo, qwen_xml

FORMATS = (
    hermes.FORMAT,
    qwen_xml.FORMAT,
    glm.FORMAT,
    llama.FORMAT,
    mistral.FORMAT,
    harmony.FORMAT,
    gemma.FORMAT,
    olmo.FORMAT,
)
