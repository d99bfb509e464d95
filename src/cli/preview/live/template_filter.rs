//! The templates that a command needs, so that it does not read all others.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::object::{GroupKind, ObjectKey};

/// Templates by key, and all templates of some namespaces.
#[derive(Clone, Default)]
pub(crate) struct TemplateFilter {
    keys_by_kind: BTreeMap<GroupKind, BTreeSet<ObjectKey>>,
    namespaces: BTreeSet<String>,
}

impl TemplateFilter {
    pub(crate) fn from_keys(keys: impl IntoIterator<Item = ObjectKey>) -> Self {
        let mut filter = Self::default();
        for key in keys {
            filter.insert_key(key);
        }
        filter
    }

    /// A key with an empty name stands for a label selector, which needs the whole namespace.
    pub(crate) fn insert_key(&mut self, key: ObjectKey) {
        if key.name().is_empty() {
            self.insert_namespace(key.namespace());
        } else {
            let keys = self.keys_by_kind.entry(key.group_kind().clone());
            keys.or_default().insert(key);
        }
    }

    pub(crate) fn insert_namespace(&mut self, namespace: &str) {
        self.namespaces.insert(namespace.to_owned());
    }

    pub(crate) fn contains_key(&self, key: &ObjectKey) -> bool {
        let keys = self.keys_by_kind.get(key.group_kind());
        self.namespaces.contains(key.namespace()) || keys.is_some_and(|keys| keys.contains(key))
    }

    /// The included namespaces that equal `namespace`, or all of them if it is empty.
    pub(super) fn iter_namespaces(&self, namespace: &str) -> impl Iterator<Item = &String> {
        self.namespaces
            .iter()
            .filter(move |included| namespace.is_empty() || *included == namespace)
    }

    /// The keys of `kind` in `namespace`, or in all namespaces if it is empty.
    pub(super) fn iter_keys(
        &self,
        kind: &GroupKind,
        namespace: &str,
    ) -> impl Iterator<Item = &ObjectKey> {
        let keys = self.keys_by_kind.get(kind).into_iter().flatten();
        keys.filter(move |key| namespace.is_empty() || key.namespace() == namespace)
    }

    pub(super) fn iter_all_keys(&self) -> impl Iterator<Item = &ObjectKey> {
        self.keys_by_kind.values().flatten()
    }
}
