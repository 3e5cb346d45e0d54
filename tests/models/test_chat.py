import pytest

import tarry as ty
from tarry.models.chat import ChatTemplate
from tarry.models.files import locate
from tests.models import tiny

MESSAGES = [{"role": "user", "content": "<b> & {{ 1 + 1 }} é"}]
TEMPLATES = {
    "{{ bos_token }}{{ messages[0].content }}": "<s><b> & {{ 1 + 1 }} é",
    "  {% if add_generation_prompt %}\nyes\n  {% endif %}\n": "yes\n",
    "{{ messages[0] | tojson }}": '{"role": "user", "content": "<b> & {{ 1 + 1 }} é"}',
    "{% for i in range(5) %}{% if i > 1 %}{% break %}{% endif %}{{ i }}{% endfor %}": "01",
    "a{% generation %}{{ messages | length }}{% endgeneration %}b": "a1b",
    "{{ tools is none }} {{ strftime_now('%%') }}": "True %",
}


def find(folder, **settings):
    tiny.write_json(folder / "tokenizer_config.json", settings)
    return ChatTemplate.find(locate(folder))


@pytest.mark.parametrize(("source", "expected"), TEMPLATES.items())
def test_the_dialect(tmp_path, source, expected):
    template = find(tmp_path, chat_template=source, bos_token={"content": "<s>"})
    assert template.render(MESSAGES) == expected


@pytest.mark.peers
@pytest.mark.parametrize("source", TEMPLATES)
def test_the_dialect_is_that_of_transformers(tmp_path, source):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_object=tiny.byte_tokenizer(), bos_token="<s>")
    theirs.chat_template = source
    theirs.save_pretrained(tmp_path)
    expected = theirs.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert ChatTemplate.find(locate(tmp_path)).render(MESSAGES) == expected


def test_where_a_template_is_kept(tmp_path):
    assert find(tmp_path) is None
    named = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    assert find(tmp_path, chat_template=named).render(MESSAGES) == "b"
    (tmp_path / "chat_template.jinja").write_text("{{ eos_token }}")
    tiny.write_json(tmp_path / "special_tokens_map.json", {"eos_token": "</s>"})
    assert find(tmp_path, chat_template=named).render(MESSAGES) == "</s>"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer_config.json' %}", "no loader"),
        ("{{ raise_exception('needs a system message') }}", "needs a system message"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_misbehaves_is_a_model_error(tmp_path, source, message):
    with pytest.raises(ty.ModelError, match=f"chat template .* failed: .*{message}"):
        find(tmp_path, chat_template=source).render(MESSAGES)
