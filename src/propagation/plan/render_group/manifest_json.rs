//! The JSON of a rendered manifest, which shares large unchanged content with its source.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

/// Shorter texts are stored whole.
const MIN_SHARED_TEXT_BYTES: usize = 4096;
/// The number of evenly spaced places of a text that are searched for in the source.
const MAX_PROBE_COUNT: usize = 32;
const PROBE_BYTES: usize = 64;
const MIN_RUN_BYTES: usize = 256;

/// A text that compares and hashes by content, however it is stored.
#[derive(Clone)]
pub(crate) struct ManifestJson {
    /// The text without its shared runs.
    own_text: Box<str>,
    shared: Option<Box<SharedRuns>>,
}

#[derive(Clone)]
struct SharedRuns {
    source: Arc<str>,
    /// Each offset in `own_text`, ascending, with the range of `source` that is inserted there.
    runs: Vec<(usize, Range<usize>)>,
}

impl From<String> for ManifestJson {
    fn from(text: String) -> Self {
        Self {
            own_text: text.into(),
            shared: None,
        }
    }
}

impl ManifestJson {
    /// Stores the long runs that `text` has in common with `source` as references.
    pub(crate) fn from_shared_source(text: String, source: &Arc<str>) -> Self {
        if text.len() < MIN_SHARED_TEXT_BYTES {
            return text.into();
        }
        let common_runs = find_common_runs(&text, source);
        let shared_bytes: usize = common_runs.iter().map(|(_, range)| range.len()).sum();
        // A reference keeps all of `source` alive after its template has changed.
        if shared_bytes <= source.len() / 4 {
            return text.into();
        }
        let mut own_text = String::with_capacity(text.len() - shared_bytes);
        let mut runs = Vec::with_capacity(common_runs.len());
        let mut copied_end = 0;
        for (start, range) in common_runs {
            own_text += &text[copied_end..start];
            copied_end = start + range.len();
            runs.push((own_text.len(), range));
        }
        own_text += &text[copied_end..];
        Self {
            own_text: own_text.into(),
            shared: Some(Box::new(SharedRuns {
                source: source.clone(),
                runs,
            })),
        }
    }

    pub(crate) fn len(&self) -> usize {
        let runs = self.shared.iter().flat_map(|shared| &shared.runs);
        self.own_text.len() + runs.map(|(_, range)| range.len()).sum::<usize>()
    }

    /// The number of bytes that are not shared.
    pub(crate) fn get_own_bytes(&self) -> usize {
        self.own_text.len()
    }

    pub(crate) fn to_text(&self) -> Cow<'_, str> {
        let Some(shared) = &self.shared else {
            return Cow::Borrowed(&self.own_text);
        };
        let mut text = String::with_capacity(self.len());
        let mut copied_end = 0;
        for (offset, range) in &shared.runs {
            text += &self.own_text[copied_end..*offset];
            text += &shared.source[range.clone()];
            copied_end = *offset;
        }
        Cow::Owned(text + &self.own_text[copied_end..])
    }
}

/// Each offset in `text`, ascending, with a range of `source` that is equal to the text there. The
/// cost is linear, since the number of searches is constant.
fn find_common_runs(text: &str, source: &str) -> Vec<(usize, Range<usize>)> {
    let text_bytes = text.as_bytes();
    let source_bytes = source.as_bytes();
    let mut runs = Vec::new();
    let mut text_end = 0;
    let mut source_end = 0;
    let stride = (text.len() / MAX_PROBE_COUNT).max(MIN_RUN_BYTES);
    for probe_start in (0..text.len().saturating_sub(PROBE_BYTES)).step_by(stride) {
        if probe_start < text_end {
            continue;
        }
        let probe = &text_bytes[probe_start..probe_start + PROBE_BYTES];
        let Some(distance) = memchr::memmem::find(&source_bytes[source_end..], probe) else {
            continue;
        };
        let match_start = source_end + distance;
        let preceding_count = (text_bytes[text_end..probe_start].iter().rev())
            .zip(source_bytes[..match_start].iter().rev())
            .take_while(|(a, b)| a == b)
            .count();
        let following_count =
            count_common_prefix(&text_bytes[probe_start..], &source_bytes[match_start..]);
        // Equal bytes between two character boundaries of `text` are whole characters in `source`.
        let start = text.ceil_char_boundary(probe_start - preceding_count);
        let end = text.floor_char_boundary(probe_start + following_count);
        if end >= start + MIN_RUN_BYTES {
            let source_start = match_start + start - probe_start;
            text_end = end;
            source_end = source_start + (end - start);
            runs.push((start, source_start..source_end));
        }
    }
    runs
}

fn count_common_prefix(a: &[u8], b: &[u8]) -> usize {
    let chunks = std::iter::zip(
        a.as_chunks::<PROBE_BYTES>().0,
        b.as_chunks::<PROBE_BYTES>().0,
    );
    let offset = chunks.take_while(|(a, b)| a == b).count() * PROBE_BYTES;
    let remainder = a[offset..].iter().zip(&b[offset..]);
    offset + remainder.take_while(|(a, b)| a == b).count()
}

impl PartialEq for ManifestJson {
    fn eq(&self, other: &Self) -> bool {
        match (&self.shared, &other.shared) {
            (Some(a), Some(b)) if Arc::ptr_eq(&a.source, &b.source) && a.runs == b.runs => {
                self.own_text == other.own_text
            }
            _ => self.len() == other.len() && self.to_text() == other.to_text(),
        }
    }
}

impl Eq for ManifestJson {}

impl Hash for ManifestJson {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.to_text().hash(state);
    }
}

impl fmt::Debug for ManifestJson {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_text().fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_text_equals_original_after_random_edits() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let alphabet = &['x', 'é', 'è', '日', '本', '"'][..random.usize(1..=6)];
            let mut characters: Vec<char> = (0..random.usize(0..20_000))
                .map(|_| alphabet[random.usize(..alphabet.len())])
                .collect();
            let source: Arc<str> = String::from_iter(&characters).into();
            for _ in 0..random.usize(0..6) {
                let start = random.usize(..=characters.len());
                let end = (start + random.usize(..50)).min(characters.len());
                characters.splice(start..end, vec!['ê'; random.usize(..50)]);
            }
            let text = String::from_iter(characters);
            let json = ManifestJson::from_shared_source(text.clone(), &source);
            assert_eq!(json.to_text(), text);
            assert_eq!(json.len(), text.len());
            assert_eq!(json, ManifestJson::from(text));
        }
    }

    #[test]
    fn large_content_is_stored_once_between_edited_fields() {
        let mut random = fastrand::Rng::with_seed(1);
        let random_text: String = (0..500_000).map(|_| random.alphanumeric()).collect();
        for content in [random_text, "x".repeat(500_000)] {
            let source: Arc<str> = format!("{{a:1,b:{content},c:2,d:{content},e:3}}").into();
            let text = format!("{{a:11,b:{content},c:22,d:{content}}}");
            let own_bytes = ManifestJson::from_shared_source(text, &source).get_own_bytes();
            assert!(own_bytes < source.len() / 10, "{own_bytes}");
        }
    }
}
