"""An identity provider: it signs tokens, and serves its public keys on loopback."""

import json
import time
from contextlib import contextmanager

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from support.upstream import upstreams

_NEW_KEY = {
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "PS256": lambda: rsa.generate_private_key(65537, 2048),
}


class Issuer:
    def __init__(self, server):
        self.server = server
        self.keys = {}  # by id: the algorithm and the private key
        self.add_key("first")
        self.publish("first")

    @property
    def section(self):
        """The contract's `jwt`."""
        jwks = self.server.url.replace("/v1", "/keys")
        return {"issuer": "https://id.example.com", "audience": "kvgate", "jwks": jwks, "tenant_claim": "org"}

    @property
    def fetches(self):
        return self.server.asked["/keys"]

    def add_key(self, key_id, algorithm="ES256", key=None):
        self.keys[key_id] = algorithm, key or _NEW_KEY[algorithm]()

    def publish(self, *key_ids, beside=()):
        def public(key_id):
            algorithm, key = self.keys[key_id]
            return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {"kid": key_id}

        self.server.pages["/keys"] = json.dumps({"keys": [*beside, *map(public, key_ids)]})

    def token(self, key_id="first", headers=None, **claims):
        """A claim of None is left out."""
        usual = {"iss": "https://id.example.com", "aud": "kvgate", "exp": int(time.time()) + 3600, "org": "acme"}
        payload = {name: value for name, value in (usual | claims).items() if value is not None}
        algorithm, key = self.keys[key_id]
        return jwt.encode(
            payload, jwt.Key.load(key, algorithm), algorithm, {"kid": key_id} if headers is None else headers
        )


@contextmanager
def issuing():
    with upstreams(1) as [server]:
        yield Issuer(server)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}
