"""Recognizing private keys and credentials, so that they are not sent to a provider."""

import re

_FILE_NAME = re.compile(
    r"""(?:
        .*\.(?:pem|key|env|p8|p12|pfx|pkcs12|jks|keystore|ppk|kdbx|keytab|ovpn|tfstate|tfvars|kubeconfig)
      | (?:.*[_.-])?id_(?:rsa|dsa|ecdsa|ed25519)(?:[_-][\w-]*)?
      | (?:.*[_.-])?(?:credentials?|creds|secrets?)(?:\.(?:json|ya?ml|toml|ini|cfg|conf|properties|xml|txt))?
      | (?:client_secret|service[_-]?account).*\.json
      | (?:.*_)?(?:accesskeys|credentials)\.csv
      | token\.json | kubeconfig | _?netrc | htpasswd | pgpass(?:\.conf)?
    )(?:\.(?:bak|backup|old|orig)|~)?""",
    re.IGNORECASE | re.VERBOSE,
)

# Each starts with a literal, which makes it many times faster to search for than their union.
_KEYS = [
    re.compile(pattern)
    for pattern in (
        # The header ends its line or is followed by the key. Code that only mentions it does neither.
        r"BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)? ?-{4,5}(?:[ \t]*[\r\n]|(?:\\+[rn]|[\s\"',+]){0,99}[\w+/]{16})",
        r"BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY-----\\+[rn](?:\\+n)?\w",
        r"LS0tLS1CRUdJTi(?:BQUklWQVRFIEtFW|BSU0EgUFJJVkFUR|BFQyBQUklWQVRF|BPUEVOU1NIIFBSSVZBVE)",  # PEM in base64
        r"PuTTY-User-Key-File-\d: ",
        r"AGE-SECRET-KEY-1[A-Z0-9]{50}",
        r"BEGIN OpenVPN Static key V1-----\s",
        r"aws_secret_access_key *= *[\w+/]{40}",
        r"\"kty\"\s*:[^{}]{0,4000}\"[dk]\"\s*:\s*\"[\w-]{22}",  # a private JSON Web Key
        r"\"d\"\s*:\s*\"[\w-]{40,2000}\"[^{}]{0,4000}\"kty\"",
    )
]
_TOKENS = [
    re.compile(pattern)
    for pattern in (
        r"sk-(?<!\wsk-)(?:(?:ant|proj|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{32,})",
        r"_live_(?<=[sr]k_live_)[A-Za-z0-9]{20,}",
        r"gh[pousr]_[A-Za-z0-9]{36,}",
        r"github_pat_\w{40,}",
        r"glpat-[\w-]{20,}",
        r"xox[abprs]-[A-Za-z0-9-]{20,}",
        r"AIza[\w-]{35}",
        r"A[KS]IA[A-Z0-9]{16}\b",
    )
]
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,99}:)[^\s/@]{1,200}@")


def is_credential_name(name: str) -> bool:
    return _FILE_NAME.fullmatch(name) is not None


def holds_key(text: str) -> bool:
    """Whether it holds a private key, for which the whole file is left out."""
    return any(pattern.search(text) for pattern in _KEYS)


def hide_tokens(text: str) -> str:
    """An otherwise useful text, without the API tokens of well-known forms and the passwords in URLs."""
    for pattern in _TOKENS:
        text = pattern.sub("[hidden]", text)
    return _URL_PASSWORD.sub(r"\1[hidden]@", text)
