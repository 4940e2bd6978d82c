//! The installation's one secret, and what is derived from it.

use actix_web::http::header::{AUTHORIZATION, HeaderMap};
use anyhow::{Context, Result, ensure};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};

#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    pub fn new(text: &str) -> Result<Self> {
        ensure!(text.len() >= 32, "LUTHIER_SECRET must have at least 32 characters; `openssl rand -hex 32` makes one");
        Ok(Self(blake3::derive_key("luthier 2027-01-04 installation secret", text.as_bytes())))
    }

    /// Unguessable without the secret, and unrelated for different `parts`.
    pub fn derive(&self, parts: &[&[u8]]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        parts.iter().for_each(|part| _ = hasher.update(blake3::hash(part).as_bytes()));
        hasher.finalize()
    }

    /// What services show to each other.
    pub fn service_token(&self) -> String {
        self.derive(&[b"service token"]).to_string()
    }

    /// Encrypts `text` so that it opens only under the same `owner`.
    pub fn seal(&self, owner: &str, text: &str) -> Result<Vec<u8>> {
        let mut sealed = text.as_bytes().to_vec();
        let nonce = self.cipher()?.seal_in_place_append_tag(Aad::from(owner), &mut sealed)?;
        Ok([nonce.as_ref(), &sealed[..]].concat())
    }

    pub fn open(&self, owner: &str, sealed: &[u8]) -> Result<String> {
        let (nonce, rest) = sealed.split_first_chunk::<NONCE_LEN>().context("the stored value is cut short")?;
        let mut rest = rest.to_vec();
        let text = self.cipher()?.open_in_place(Nonce::from(nonce), Aad::from(owner), &mut rest);
        Ok(String::from_utf8(text.ok().context("it was stored under another LUTHIER_SECRET; set it again")?.into())?)
    }

    fn cipher(&self) -> Result<RandomizedNonceKey> {
        Ok(RandomizedNonceKey::new(&AES_256_GCM, self.derive(&[b"stored secrets"]).as_bytes())?)
    }
}

/// A bearer token's hash. Two compare in constant time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Credential(pub blake3::Hash);

impl Credential {
    pub fn new(token: &str) -> Self {
        Self(blake3::hash(token.trim().as_bytes()))
    }

    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| Self::new(token))
    }
}
