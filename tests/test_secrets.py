import pytest

from commtune.secrets import hide_in


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("HF_TOKEN", "hf_s3cr3tvalue", "<hidden>"),
        ("PGPASSWORD", "s3cr3tvalue", "<hidden>"),
        ("OSS_ACCESSKEY", "s3cr3tvalue", "<hidden>"),
        ("AUTHORIZATION", "Bearer s3cr3t", "<hidden>"),
        ("HTTPS_PROXY", "http://me:s3cr3t@proxy:3128", "http://me:<hidden>@proxy:3128"),
        ("HF_ENDPOINT", "http://mirror:8080/a@b", "http://mirror:8080/a@b"),
        ("TOKENIZERS_PARALLELISM", "disabled", "disabled"),
        ("VLLM_TOKEN_THRESHOLD", "16777216", "16777216"),
    ],
)
def test_what_is_stored_of_a_variable(name, value, stored):
    assert hide_in({"env": {name: value}}) == {"env": {name: stored}}
