//! A compact object UID, which needs no allocation in the usual UUID format.

use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::num::NonZeroU64;
use std::sync::{Arc, LazyLock};

use foldhash::quality::RandomState;
use uuid::Uuid;

/// An object's UID in 16 bytes. `Display` reproduces the original text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ObjectUid {
    /// The halves of a lowercase hyphenated UUID, as kube-apiserver generates. Its version makes
    /// the first half non-zero, so the enum needs no separate discriminant.
    Uuid(NonZeroU64, u64),
    /// Any other text, which an aggregated API server may use.
    Text(Arc<String>),
}

/// Identifies an [`ObjectUid`] within this process, in half of its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct UidDigest(NonZeroU64);

impl ObjectUid {
    /// The digest of this UID.
    pub(crate) fn compute_digest(&self) -> UidDigest {
        UidDigest(compute_local_digest(self))
    }
}

/// A digest of `value` that is stable only within this process.
pub(super) fn compute_local_digest(value: impl Hash) -> NonZeroU64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    NonZeroU64::MIN.saturating_add(HASHER.hash_one(value))
}

impl From<&str> for ObjectUid {
    fn from(text: &str) -> Self {
        let is_canonical =
            |uuid: &Uuid| *uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()) == *text;
        Uuid::try_parse(text)
            .ok()
            .filter(is_canonical)
            .and_then(|uuid| {
                let (high_bits, low_bits) = uuid.as_u64_pair();
                Some(Self::Uuid(NonZeroU64::new(high_bits)?, low_bits))
            })
            .unwrap_or_else(|| Self::Text(Arc::new(text.to_owned())))
    }
}

impl fmt::Display for ObjectUid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uuid(high_bits, low_bits) => {
                Uuid::from_u64_pair(high_bits.get(), *low_bits).fmt(f)
            }
            Self::Text(text) => text.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uid_display_round_trips_any_text() {
        let canonical_uid = "0b7f3a52-9c1e-4d6a-8f20-5e4c7d91ab03";
        assert!(matches!(
            ObjectUid::from(canonical_uid),
            ObjectUid::Uuid(..)
        ));
        for text in [
            canonical_uid,
            &canonical_uid.to_uppercase(),
            &canonical_uid.replace('-', ""),
            "00000000-0000-0000-8f20-5e4c7d91ab03",
            "",
            "seven",
        ] {
            assert_eq!(ObjectUid::from(text).to_string(), text);
        }
    }
}
