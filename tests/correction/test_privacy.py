import pickle
import re
from dataclasses import FrozenInstanceError

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_index_crag.correction.privacy import Privacy

PRIVATE = """ann.lee+shop@mail.example.co.uk|josé@exämple.de|ann＠example.org|ann [at] example.org
ann@exam\u200bple.org
4111111111111111|4111 1111 1111 1111|5500-0000-0000-0004|3782 822463 10005|４１１１ １１１１ １１１１ １１１１
4111\u00a01111\u00a01111\u00a01111|+44 20 7946 0958|+1 (415) 555-0132|(415) 555-0132|415-555-0132
415.555.0132
020 7946 0958|07700 900123|06 12 34 56 78|+4930901820|138 0013 8000|0049 30 901820|DE89 3704 0044 0532 0130 00
GB82WEST12345698765432|be68 5390 0754 7034|sk-proj-abcDEF123456ghiJKL|tvly-dev-0a1b2c3d4e5f6g7h
AKIAIOSFODNN7EXAMPLE
9f86d081884c7d659a2feaa0c55ad015|q7Xk2LmP9vTz4RbW8nYc|eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln
078-05-1120|078 05 1120|QQ 12 34 56 C|529.982.247-25|11010519491231002X|wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"""
ORDINARY = """1914-1918|1990 2000 2010 2020|2024-03-15|01.02.2024|03/15/2024 10:30|01-02-2024|$1,299,000.50
1 000 000 000
10000-20000|v10.15.7|10.0.19045.3803|ISBN 978-0-306-40615-7|9780306406157|ISBN 0306406152|0-306-40615-2|CVE-2021-44228
part number 415-555-0132|STM32F407VGT6|MZ-V8P1T0B/AM|Donaudampfschifffahrtsgesellschaft
AbstractSingletonProxyFactoryBean
4111 1111 1111 1112|3.14159265358979|paraphrase-multilingual-MiniLM-L12-v2|sk-learn|hf_hub_download|react@18.2.0
the password is incorrect|token: expired|cell 2019-2023|02134-1234|convertUtf8ToBase64String|100 200 300 400
UTC+02:00|pin 12|pin 100|passport 2027|pass --no-cache|the password policy|account 12|secret 2024-03-15|sort -u a.txt
error ID 4625|part 078-05-1120|bypass=true|docker run -p 80:8080"""


@pytest.mark.parametrize("private", re.split(r"[|\n]", PRIVATE))
def test_private_details_are_removed(private):
    assert Privacy().outgoing(f"refund for {private} order", "web") == "refund for order"


@pytest.mark.parametrize("ordinary", re.split(r"[|\n]", ORDINARY))
def test_look_alikes_stay(ordinary):
    assert Privacy().outgoing(f"what of {ordinary} then", "web") == f"what of {ordinary} then"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("card 12 4111 1111 1111 1111 12 26", "card 12 12 26"),
        ("call me on 5550132 today", "call me on today"),
        ("my password is hunter2! why", "my password is why"),
        ("redis://ann:hunter2@host fails", "redis:// host fails"),
        ("my passport number is X1234567, is it valid", "my passport number is , is it valid"),
        ("SSN 078051120 lost", "SSN lost"),
        ("NI number: qq123456c wrong", "NI number: wrong"),
        ("sort code 12-34-56 account 12345678 blocked", "sort code account blocked"),
        ("my password is sunshine, why", "my password is why"),
        ("password: correcthorse fails", "password: fails"),
        ("mysql -pS3cr3tPw9 fails", "mysql -p fails"),
        ("pwd=abc fails", "pwd= fails"),
        ("DB_PASS=x9 fails", "DB_PASS= fails"),
        ('password: "blue horse" fails', "password: fails"),
        ("password Summer2024! fails", "password fails"),
        ("curl -u admin:letmein fails", "curl -u fails"),
        ("Authorization: Basic YWRtaW46cHc= fails", "Authorization: Basic fails"),
        ("CVV 737 and my PIN is 4821, why", "CVV and my PIN is , why"),
        ("请发给ann@example.org谢谢", "请发给 谢谢"),
    ],
)
def test_details_are_found_among_their_neighbours(text, left):
    assert Privacy().redacted(text) == left


@given(st.text(), st.text())
def test_no_surroundings_hide_a_card(before, after):
    assert "4111 1111 1111 1111" not in Privacy().redacted(f"{before} 4111 1111 1111 1111 {after}")


def test_patterns_apply_with_or_without_the_built_in_ones():
    query, patterns = "ACME-12 Falcon a@example.org price", [r"ACME-\d+", re.compile("falcon", re.I), "z*"]
    assert Privacy(patterns=patterns).outgoing(query, "web") == "price"
    assert Privacy(redact=False, patterns=patterns).outgoing(query, "web") == "a@example.org price"
    assert Privacy(redact=False).outgoing(query, "web") == query


@pytest.mark.parametrize("query", ["", "ann@example.org?", "who is ann@example.org"])
def test_nothing_searchable_is_not_sent(query):
    assert Privacy(hook=lambda query: "asked").outgoing(query, "web") is None


def test_the_hook_gets_the_redacted_query_and_has_the_last_word():
    assert Privacy(hook=str.upper).outgoing("oven ann@example.org", "web") == "OVEN"


@pytest.mark.parametrize("hook", [lambda query: None, lambda query: " ", lambda query: True, int])
def test_a_hook_fails_closed_and_the_query_is_not_logged(hook, caplog):
    assert Privacy(hook=hook).outgoing("falcon oven", "web") is None
    assert "falcon" not in caplog.text


async def async_hook(query):
    return query


@pytest.mark.parametrize(
    "bad",
    [{"redact": "no"}, {"follow_up": 1}, {"hook": "x"}, {"hook": async_hook}, {"patterns": ["("]}, {"patterns": [1]}],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        Privacy(**bad)


def test_it_is_a_value_that_does_not_show_its_patterns():
    privacy = Privacy(patterns="falcon")
    assert pickle.loads(pickle.dumps(privacy)) == privacy
    assert "falcon" not in repr(privacy)
    with pytest.raises(FrozenInstanceError):
        privacy.redact = False
