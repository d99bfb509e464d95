//! An index that finds the policies which can match a template without scanning all policies.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::WILDCARD;
use crate::api::object::{ObjectKey, SelectorTarget};
use crate::api::selector::ResourceSelector;

type StringKeyedMap<T> = HashMap<Box<str>, T>;
/// Policy keys by kind, namespace, name, label key and label value. An empty string matches any
/// value, except as a label value.
type BucketTree = StringKeyedMap<StringKeyedMap<StringKeyedMap<LabelBuckets>>>;
type LabelBuckets = StringKeyedMap<StringKeyedMap<BTreeSet<ObjectKey>>>;
/// A path in a [`BucketTree`].
type BucketPath = [Box<str>; 5];

/// Stores one `T` per policy, indexed by the kinds, namespaces, names and labels in the policy's
/// selectors. A clone takes constant time, and a later change copies one namespace's policies.
#[derive(Clone, Debug)]
pub struct SelectorIndex<T> {
    /// By the policies' namespace, which is empty for cluster-scoped policies.
    shards: Arc<BTreeMap<Arc<str>, Arc<NamespaceShard<T>>>>,
}

#[derive(Clone, Debug)]
struct NamespaceShard<T> {
    policies: BTreeMap<ObjectKey, (T, Arc<[BucketPath]>)>,
    buckets: BucketTree,
}

impl<T> Default for SelectorIndex<T> {
    fn default() -> Self {
        Self {
            shards: Arc::default(),
        }
    }
}

impl<T: Clone> SelectorIndex<T> {
    /// Adds or replaces `policy`. With no `selectors`, it is a candidate for every object in its
    /// scope.
    pub(crate) fn insert_with_selectors(
        &mut self,
        policy: ObjectKey,
        selectors: &[ResourceSelector],
        value: T,
    ) {
        self.remove(&policy);
        let mut paths: BTreeSet<BucketPath> = selectors.iter().map(build_bucket_path).collect();
        if selectors.is_empty() {
            paths.insert(BucketPath::default());
        }
        let shard = Arc::make_mut(&mut self.shards)
            .entry(policy.namespace().into())
            .or_insert_with(|| {
                Arc::new(NamespaceShard {
                    policies: BTreeMap::new(),
                    buckets: BucketTree::default(),
                })
            });
        let shard = Arc::make_mut(shard);
        for [kind, namespace, name, label_key, label_value] in paths.iter().cloned() {
            let namespaces = shard.buckets.entry(kind).or_default();
            let names = namespaces.entry(namespace).or_default();
            let labels = names.entry(name).or_default();
            let values = labels.entry(label_key).or_default();
            let keys = values.entry(label_value).or_default();
            keys.insert(policy.clone());
        }
        let paths = paths.into_iter().collect();
        shard.policies.insert(policy, (value, paths));
    }

    /// Removes `policy`, and returns its value.
    pub(crate) fn remove(&mut self, policy: &ObjectKey) -> Option<T> {
        self.get(policy)?;
        let shards = Arc::make_mut(&mut self.shards);
        let shard = Arc::make_mut(shards.get_mut(policy.namespace())?);
        let (value, paths) = shard.policies.remove(policy)?;
        for [kind, namespace, name, label_key, label_value] in paths.iter() {
            prune_entry(&mut shard.buckets, kind, |namespaces| {
                prune_entry(namespaces, namespace, |names| {
                    prune_entry(names, name, |labels| {
                        prune_entry(labels, label_key, |values| {
                            prune_entry(values, label_value, |keys| {
                                keys.remove(policy);
                                keys.is_empty()
                            })
                        })
                    })
                })
            });
        }
        if shard.policies.is_empty() {
            shards.remove(policy.namespace());
        }
        Some(value)
    }
}

impl<T> SelectorIndex<T> {
    /// The value of `policy`.
    pub(crate) fn get(&self, policy: &ObjectKey) -> Option<&T> {
        let shard = self.shards.get(policy.namespace())?;
        shard.policies.get(policy).map(|(value, _)| value)
    }

    /// All values, sorted by the policies' namespace and key.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        let entries = self
            .shards
            .values()
            .flat_map(|shard| shard.policies.values());
        entries.map(|(value, _)| value)
    }

    /// The values of the policies whose scope overlaps `namespace`; all if that is empty.
    pub(crate) fn iter_scope(&self, namespace: &str) -> impl Iterator<Item = &T> {
        let all_shards = self.shards.values().take_while(|_| namespace.is_empty());
        let overlapping_shards = ["", namespace]
            .into_iter()
            .filter(|_| !namespace.is_empty())
            .filter_map(|namespace| self.shards.get(namespace));
        let entries =
            (all_shards.chain(overlapping_shards)).flat_map(|shard| shard.policies.values());
        entries.map(|(value, _)| value)
    }

    /// The values of the policies whose selectors match the kind, namespace and name of `target`,
    /// in the order of [`Self::iter`]. [`super::compute_match_priority`] checks `apiVersion` and
    /// labels.
    pub(crate) fn find_candidates(&self, target: SelectorTarget) -> Vec<&T> {
        self.collect_candidates(target, |labels, keys| {
            keys.extend(labels.values().flat_map(HashMap::values).flatten());
        })
    }

    /// Like [`Self::find_candidates`], but omits most policies whose `matchLabels` do not match.
    pub(crate) fn find_candidates_by_labels(&self, target: SelectorTarget) -> Vec<&T> {
        self.collect_candidates(target, |labels, keys| {
            let target_labels = (target.labels.iter())
                .filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)));
            let buckets = target_labels
                .chain([("", "")])
                .filter_map(|(key, value)| labels.get(key)?.get(value));
            keys.extend(buckets.flatten());
        })
    }

    fn collect_candidates<'a>(
        &'a self,
        target: SelectorTarget,
        add_keys: impl Fn(&'a LabelBuckets, &mut Vec<&'a ObjectKey>),
    ) -> Vec<&'a T> {
        let namespace = Some(target.namespace).filter(|namespace| !namespace.is_empty());
        let shards = std::iter::once("")
            .chain(namespace)
            .filter_map(|namespace| self.shards.get(namespace));
        let mut candidates = Vec::new();
        for shard in shards {
            let mut keys = Vec::new();
            for labels in iter_exact_and_wildcard(&shard.buckets, target.kind)
                .flat_map(|namespaces| iter_exact_and_wildcard(namespaces, target.namespace))
                .flat_map(|names| iter_exact_and_wildcard(names, target.name))
            {
                add_keys(labels, &mut keys);
            }
            keys.sort_unstable();
            keys.dedup();
            let entries = keys.into_iter().filter_map(|key| shard.policies.get(key));
            candidates.extend(entries.map(|(value, _)| value));
        }
        candidates
    }
}

fn build_bucket_path(selector: &ResourceSelector) -> BucketPath {
    let kind = if selector.kind == WILDCARD {
        ""
    } else {
        &selector.kind
    };
    // A selector that has a name ignores its labels.
    let label_selector = selector
        .label_selector
        .as_ref()
        .filter(|_| selector.name.is_empty());
    let (label_key, label_value) = label_selector
        .and_then(|labels| labels.match_labels.iter().next())
        .map_or(("", ""), |(key, value)| (key, value));
    [
        kind,
        &selector.namespace,
        &selector.name,
        label_key,
        label_value,
    ]
    .map(Box::from)
}

/// Calls `remove_from` with the value of `key`, and removes the entry if that returns true. Returns
/// whether `map` is then empty.
fn prune_entry<T>(
    map: &mut StringKeyedMap<T>,
    key: &str,
    remove_from: impl FnOnce(&mut T) -> bool,
) -> bool {
    if map.get_mut(key).is_some_and(remove_from) {
        map.remove(key);
    }
    map.is_empty()
}

fn iter_exact_and_wildcard<'a, T>(
    map: &'a StringKeyedMap<T>,
    key: &str,
) -> impl Iterator<Item = &'a T> + use<'a, T> {
    [map.get(key), map.get("")].into_iter().flatten()
}
