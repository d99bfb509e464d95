//! The lists of a Rollout that have an entry for each template. They can be long, so they are
//! indexed, and revisions share their unchanged entries.

use std::borrow::Cow;
use std::fmt;
use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock, OnceLock};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::api::binding::ObjectRef;
use crate::api::object::{ObjectKey, get_api_group};

/// An entry of a [`TemplateList`].
pub(crate) trait ListEntry: Eq {
    /// The template that the entry describes.
    fn object(&self) -> &ObjectRef;

    /// The entry's approximate size, in object references.
    fn get_weight(&self) -> usize {
        1
    }
}

/// An immutable list that is cheap to clone, compare and search. It is serialized as an array.
pub(crate) struct TemplateList<T>(Arc<ListData<T>>);

struct ListData<T> {
    entries: Vec<Arc<T>>,
    /// Indices into `entries`, by [`hash_name`].
    indices: OnceLock<HashTable<usize>>,
    layout: OnceLock<PageLayout>,
}

/// The pages that store a list outside its Rollout.
pub(crate) struct PageLayout {
    /// The id of the page that lists the others.
    pub(crate) index_id: String,
    /// The id and the entry count of each other page, in order.
    pub(crate) leaves: Vec<(String, usize)>,
}

impl<T> TemplateList<T> {
    pub(crate) fn new(entries: Vec<Arc<T>>) -> Self {
        Self(Arc::new(ListData {
            entries,
            indices: OnceLock::new(),
            layout: OnceLock::new(),
        }))
    }

    pub(crate) fn entries(&self) -> &[Arc<T>] {
        &self.0.entries
    }

    pub(crate) fn iter(&self) -> <&Self as IntoIterator>::IntoIter {
        self.into_iter()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.entries.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.entries.is_empty()
    }

    /// Whether `other` is a clone of this list.
    pub(crate) fn is_same_allocation(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Set once the list has been encoded as pages, or decoded from them.
    pub(crate) fn layout(&self) -> &OnceLock<PageLayout> {
        &self.0.layout
    }
}

impl<T: ListEntry> TemplateList<T> {
    /// Returns a list of `entries`. It shares each equal entry with this list, and is a clone of
    /// this list if nothing differs.
    pub(crate) fn rebuild(&self, entries: impl IntoIterator<Item = T>) -> Self {
        let share_entry = |(position, entry): (usize, T)| {
            let is_equal = |shared: &&Arc<T>| ***shared == entry;
            let shared = self.entries().get(position).filter(is_equal).or_else(|| {
                self.iter_indices(split_name(&entry.object().name))
                    .map(|index| &self.entries()[index])
                    .find(is_equal)
            });
            shared.cloned().unwrap_or_else(|| Arc::new(entry))
        };
        let entries: Vec<Arc<T>> = entries.into_iter().enumerate().map(share_entry).collect();
        if entries == self.entries() {
            self.clone()
        } else {
            Self::new(entries)
        }
    }

    /// The entries whose reference equals `object`.
    pub(crate) fn iter_by_object<'a>(
        &'a self,
        object: &ObjectRef,
    ) -> impl Iterator<Item = &'a T> + use<'a, T> {
        self.collect_in_order(
            self.iter_indices(split_name(&object.name))
                .filter(|index| self.entries()[*index].object() == object),
        )
    }

    /// The entries that reference `template`, in any API version.
    pub(crate) fn iter_by_template<'a>(
        &'a self,
        template: &ObjectKey,
    ) -> impl Iterator<Item = &'a T> + use<'a, T> {
        self.collect_in_order(self.iter_template_indices(template))
    }

    /// The index of the first entry that references `template`.
    pub(crate) fn find_index(&self, template: &ObjectKey) -> Option<usize> {
        self.iter_template_indices(template).min()
    }

    /// The first entry that references `template`.
    pub(crate) fn find_entry(&self, template: &ObjectKey) -> Option<&T> {
        Some(&self.entries()[self.find_index(template)?])
    }

    fn collect_in_order(&self, indices: impl Iterator<Item = usize>) -> std::vec::IntoIter<&T> {
        let mut indices: Vec<usize> = indices.collect();
        indices.sort_unstable();
        let entries: Vec<&T> = indices
            .into_iter()
            .map(|index| &*self.entries()[index])
            .collect();
        entries.into_iter()
    }

    fn iter_template_indices(&self, template: &ObjectKey) -> impl Iterator<Item = usize> {
        let qualifier = Some(template.namespace()).filter(|namespace| !namespace.is_empty());
        [""].into_iter()
            .chain(qualifier)
            .flat_map(|namespace| self.iter_indices((namespace, template.name())))
            .filter(|index| has_kind(self.entries()[*index].object(), template))
    }

    fn iter_indices(&self, name: (&str, &str)) -> impl Iterator<Item = usize> {
        let get_name = |index: usize| split_name(&self.entries()[index].object().name);
        let indices = self.0.indices.get_or_init(|| {
            let mut indices = HashTable::with_capacity(self.len());
            for index in 0..self.len() {
                indices.insert_unique(hash_name(get_name(index)), index, |other| {
                    hash_name(get_name(*other))
                });
            }
            indices
        });
        indices
            .iter_hash(hash_name(name))
            .copied()
            .filter(move |index| get_name(*index) == name)
    }
}

/// Splits `NAMESPACE/NAME`. The namespace of an unqualified name is empty.
pub(super) fn split_name(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or(("", name))
}

pub(super) fn has_kind(object: &ObjectRef, template: &ObjectKey) -> bool {
    template
        .group_kind()
        .is_group_kind(get_api_group(&object.api_version), &object.kind)
}

fn hash_name(name: (&str, &str)) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    HASHER.hash_one(name)
}

impl<T> Clone for TemplateList<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Default for TemplateList<T> {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

impl<T: Eq> PartialEq for TemplateList<T> {
    fn eq(&self, other: &Self) -> bool {
        self.is_same_allocation(other) || self.entries() == other.entries()
    }
}

impl<T: fmt::Debug> fmt::Debug for TemplateList<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.entries().fmt(formatter)
    }
}

impl<'a, T> IntoIterator for &'a TemplateList<T> {
    type Item = &'a T;
    type IntoIter = std::iter::Map<std::slice::Iter<'a, Arc<T>>, fn(&'a Arc<T>) -> &'a T>;

    fn into_iter(self) -> Self::IntoIter {
        self.entries().iter().map(Arc::as_ref)
    }
}

impl<T: Serialize> Serialize for TemplateList<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.entries().serialize(serializer)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TemplateList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::new)
    }
}

impl<T: JsonSchema> JsonSchema for TemplateList<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        Vec::<T>::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Vec::<T>::json_schema(generator)
    }
}
