//! A bit set of clusters. It is compact because the hub keeps several per template.

use std::sync::{LazyLock, Mutex, PoisonError};

use foldhash::HashMap;

/// Assigns a bit to each cluster name on first use. Sets are only compared and counted, so no
/// result depends on the assignment order.
static BIT_INDEX_BY_CLUSTER: LazyLock<Mutex<HashMap<String, usize>>> =
    LazyLock::new(Mutex::default);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ClusterSet(Vec<u64>);

impl ClusterSet {
    pub(crate) fn from_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut bit_indexes = BIT_INDEX_BY_CLUSTER
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let mut words = Vec::new();
        for name in names {
            let next_index = bit_indexes.len();
            let bit_index = bit_indexes
                .get(name)
                .copied()
                .unwrap_or_else(|| *bit_indexes.entry(name.to_owned()).or_insert(next_index));
            words.resize(words.len().max(bit_index / 64 + 1), 0);
            words[bit_index / 64] |= 1 << (bit_index % 64);
        }
        Self(words)
    }

    pub(crate) fn insert_all(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (word, other_word) in self.0.iter_mut().zip(&other.0) {
            *word |= other_word;
        }
    }

    pub(crate) fn count_clusters(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }
}
