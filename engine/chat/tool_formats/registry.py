"""The tool-call formats. A new format is a file here and a line in `FORMATS`."""

from rlctl.engine.chat.tool_formats import gemma, glm, harmony, hermes, llama, mistral, qwen_xml

FORMATS = (
    hermes.FORMAT,
    qwen_xml.FORMAT,
    glm.FORMAT,
    llama.FORMAT,
    mistral.FORMAT,
    harmony.FORMAT,
    gemma.FORMAT,
)
