//! Stores the long lists of a Rollout outside it, so that its size depends neither on the number of
//! its templates nor on its history.
//!
//! A list becomes content-addressed pages of entries, and an index page with their ids. Page
//! boundaries follow from the templates' names, so an edit stores one page of entries and an index.

use std::hash::Hasher;
use std::sync::Arc;

use foldhash::HashMap;
use ring::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::archive::SnapshotDecodeError;
use super::history::MAX_HISTORY_REVISIONS;
use super::snapshot::format_snapshot_id;
use crate::api::rollout::{
    KindSummary, ListEntry, PageLayout, Rollout, RolloutStatus, StatusPages, TemplateList,
};

/// Distinguishes the id of a page from that of a snapshot.
const PAGE_ID_PREFIX: &str = "list-";
/// A list of at most this [`ListEntry::get_weight`] stays in the Rollout.
const MAX_INLINE_WEIGHT: usize = 50;
const AVERAGE_PAGE_ENTRY_COUNT: u64 = 64;
/// A page ends with the entry that takes it past this weight.
const MAX_PAGE_WEIGHT: usize = 256;

/// A part of a list, or the index of a list's parts.
#[derive(Debug, PartialEq)]
pub(crate) struct ListPage {
    /// A keyed hash of `json`.
    pub(crate) id: String,
    /// Stored data: `{"entries": [...]}`, or `{"pages": [ID, ...]}` for an index.
    pub(super) json: Vec<u8>,
    /// Empty unless this is an index.
    pub(crate) leaf_ids: Vec<String>,
}

#[derive(Deserialize)]
struct IndexBody {
    #[serde(default)]
    pages: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct LeafBody<E> {
    entries: E,
}

impl ListPage {
    pub(super) fn from_json(id: &str, json: Vec<u8>) -> serde_json::Result<Self> {
        let IndexBody { pages } = serde_json::from_slice(&json)?;
        Ok(Self {
            id: id.to_owned(),
            json,
            leaf_ids: pages,
        })
    }

    pub(crate) fn decode_entries<T: DeserializeOwned>(
        &self,
    ) -> Result<Vec<T>, SnapshotDecodeError> {
        let body: LeafBody<Vec<T>> = serde_json::from_slice(&self.json)?;
        Ok(body.entries)
    }
}

/// Whether the Secrets with the label value `id` store a page, as opposed to a snapshot.
pub(crate) fn is_page_id(id: &str) -> bool {
    id.starts_with(PAGE_ID_PREFIX)
}

/// The id of a page that is missing or cannot be decoded.
#[derive(Debug, PartialEq)]
pub(crate) struct UnavailablePage(pub(crate) String);

/// Pages, by id.
#[derive(Default)]
pub(crate) struct PageCache(pub(super) HashMap<String, Arc<ListPage>>);

impl PageCache {
    /// Returns the form of `rollout` to store, and caches its pages. The pages of `previous` are
    /// reused.
    pub(super) fn encode_rollout(
        &mut self,
        hash_key: &hmac::Key,
        rollout: &Rollout,
        previous: &RolloutStatus,
    ) -> Rollout {
        let mut encoded = rollout.clone();
        let status = &mut encoded.status;
        let mut encoder = ListEncoder {
            cache: self,
            hash_key,
        };
        status.pages = StatusPages {
            objects: encoder.take_list(&mut status.objects, &previous.objects, MAX_INLINE_WEIGHT),
            created: encoder.take_list(&mut status.created, &previous.created, MAX_INLINE_WEIGHT),
            replica_distributions: encoder.take_list(
                &mut status.replica_distributions,
                &previous.replica_distributions,
                MAX_INLINE_WEIGHT,
            ),
            kinds: Vec::new(),
        };
        if !status.pages.objects.is_empty() {
            status.pages.kinds = KindSummary::from_objects(&rollout.status.objects);
        }
        // Clusters can pin any number of revisions in addition to the recent ones.
        let first_inline_index = status
            .history
            .len()
            .saturating_sub(2 * MAX_HISTORY_REVISIONS);
        for (index, revision) in status.history.iter_mut().enumerate() {
            let base = previous
                .find_revision(revision.number)
                .or(previous.history.last());
            let base = base.map(|base| base.objects.clone()).unwrap_or_default();
            let max_weight = if index < first_inline_index {
                0
            } else {
                MAX_INLINE_WEIGHT
            };
            revision.page = encoder.take_list(&mut revision.objects, &base, max_weight);
        }
        encoded
    }

    /// The inverse of [`Self::encode_rollout`]. The result shares its lists and entries with
    /// `known_statuses` where their pages are equal.
    pub(super) fn decode_rollout(
        &self,
        mut rollout: Rollout,
        known_statuses: &[&RolloutStatus],
    ) -> Result<Rollout, UnavailablePage> {
        let status = &mut rollout.status;
        let pages = std::mem::take(&mut status.pages);
        let known = known_statuses.iter();
        self.decode_list(
            &pages.objects,
            &mut status.objects,
            known.clone().map(|known| &known.objects),
        )?;
        self.decode_list(
            &pages.created,
            &mut status.created,
            known.clone().map(|known| &known.created),
        )?;
        self.decode_list(
            &pages.replica_distributions,
            &mut status.replica_distributions,
            known.clone().map(|known| &known.replica_distributions),
        )?;
        for index in 0..status.history.len() {
            let (earlier, remaining) = status.history.split_at_mut(index);
            let revision = &mut remaining[0];
            let revisions = known
                .clone()
                .flat_map(|known| &known.history)
                .chain(earlier.last());
            self.decode_list(
                &std::mem::take(&mut revision.page),
                &mut revision.objects,
                revisions.map(|known| &known.objects),
            )?;
        }
        Ok(rollout)
    }

    /// Sets `list` to the list of the index page `index_id`, unless that id is empty.
    fn decode_list<'a, T: DeserializeOwned + 'a>(
        &self,
        index_id: &str,
        list: &mut TemplateList<T>,
        known_lists: impl Iterator<Item = &'a TemplateList<T>> + Clone,
    ) -> Result<(), UnavailablePage> {
        if index_id.is_empty() {
            return Ok(());
        }
        if let Some(known) = known_lists
            .clone()
            .find(|known| get_index_id(known) == Some(index_id))
        {
            *list = known.clone();
            return Ok(());
        }
        let get_page = |id: &str| self.0.get(id).ok_or_else(|| UnavailablePage(id.to_owned()));
        let pages: Vec<_> = get_page(index_id)?
            .leaf_ids
            .iter()
            .map(|id| get_page(id))
            .collect::<Result<_, _>>()?;
        let known_leaves: HashMap<&str, &[Arc<T>]> = known_lists.flat_map(iter_leaves).collect();
        let mut entries = Vec::new();
        let mut leaves = Vec::new();
        for page in pages {
            let start = entries.len();
            match known_leaves.get(page.id.as_str()) {
                Some(known_entries) => entries.extend_from_slice(known_entries),
                None => entries.extend(
                    page.decode_entries::<Arc<T>>()
                        .map_err(|_| UnavailablePage(page.id.clone()))?,
                ),
            }
            leaves.push((page.id.clone(), entries.len() - start));
        }
        *list = TemplateList::new(entries);
        list.layout().get_or_init(|| PageLayout {
            index_id: index_id.to_owned(),
            leaves,
        });
        Ok(())
    }
}

struct ListEncoder<'a> {
    cache: &'a mut PageCache,
    hash_key: &'a hmac::Key,
}

impl ListEncoder<'_> {
    /// Empties `list` if it is heavier than `max_weight`, and returns the id of its index page.
    /// Otherwise returns an empty id.
    fn take_list<T: ListEntry + Serialize>(
        &mut self,
        list: &mut TemplateList<T>,
        base: &TemplateList<T>,
        max_weight: usize,
    ) -> String {
        if list.layout().get().is_none()
            && list.iter().map(T::get_weight).sum::<usize>() <= max_weight
        {
            return String::new();
        }
        let list = std::mem::take(list);
        let layout = list
            .layout()
            .get_or_init(|| self.encode_pages(list.entries(), base));
        layout.index_id.clone()
    }

    fn encode_pages<T: ListEntry + Serialize>(
        &mut self,
        mut entries: &[Arc<T>],
        base: &TemplateList<T>,
    ) -> PageLayout {
        let base_leaves: HashMap<*const T, _> = iter_leaves(base)
            .filter_map(|leaf| Some((Arc::as_ptr(leaf.1.first()?), leaf)))
            .collect();
        let mut leaves = Vec::new();
        while let Some(first) = entries.first() {
            let (leaf, remaining) = entries.split_at(count_page_entries(entries));
            let id = match base_leaves.get(&Arc::as_ptr(first)) {
                Some((id, base_leaf)) if *base_leaf == leaf => (*id).to_owned(),
                _ => self.insert_page(&LeafBody { entries: leaf }, Vec::new()),
            };
            leaves.push((id, leaf.len()));
            entries = remaining;
        }
        let leaf_ids: Vec<String> = leaves.iter().map(|(id, _)| id.clone()).collect();
        let index_id = self.insert_page(&json!({"pages": leaf_ids}), leaf_ids);
        PageLayout { index_id, leaves }
    }

    fn insert_page(&mut self, body: &impl Serialize, leaf_ids: Vec<String>) -> String {
        let json = serde_json::to_vec(body).unwrap_or_default();
        let id = format!(
            "{PAGE_ID_PREFIX}{}",
            format_snapshot_id(hmac::sign(self.hash_key, &json))
        );
        let page = ListPage {
            id: id.clone(),
            json,
            leaf_ids,
        };
        self.cache
            .0
            .entry(id.clone())
            .or_insert_with(|| Arc::new(page));
        id
    }
}

/// The number of `entries` in their first page. A page ends at a name with a particular hash, so an
/// insertion or a removal changes no other page. Another hash function would only store new pages.
fn count_page_entries<T: ListEntry>(entries: &[Arc<T>]) -> usize {
    let mut weight = 0;
    let last_index = entries.iter().position(|entry| {
        weight += entry.get_weight();
        let mut hasher = std::hash::DefaultHasher::new();
        hasher.write(entry.object().name.as_bytes());
        weight > MAX_PAGE_WEIGHT || hasher.finish().is_multiple_of(AVERAGE_PAGE_ENTRY_COUNT)
    });
    last_index.map_or(entries.len(), |index| index + 1)
}

fn get_index_id<T>(list: &TemplateList<T>) -> Option<&str> {
    Some(&list.layout().get()?.index_id)
}

/// The id and the entries of each page of `list`, other than its index.
fn iter_leaves<T>(list: &TemplateList<T>) -> impl Iterator<Item = (&str, &[Arc<T>])> {
    let leaves = list
        .layout()
        .get()
        .into_iter()
        .flat_map(|layout| &layout.leaves);
    leaves.scan(list.entries(), |entries, (id, count)| {
        Some((id.as_str(), entries.split_off(..*count)?))
    })
}

/// The ids of all pages of the lists in `status`, which is decoded.
pub(super) fn iter_page_ids(status: &RolloutStatus) -> impl Iterator<Item = &str> {
    let revisions = status
        .history
        .iter()
        .map(|revision| revision.objects.layout());
    [
        status.objects.layout(),
        status.created.layout(),
        status.replica_distributions.layout(),
    ]
    .into_iter()
    .chain(revisions)
    .filter_map(|layout| layout.get())
    .flat_map(|layout| {
        layout
            .leaves
            .iter()
            .map(|(id, _)| id)
            .chain([&layout.index_id])
    })
    .map(String::as_str)
}
