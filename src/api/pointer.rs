//! The text form of JSON Pointers (RFC 6901).

use std::borrow::Cow;

/// Escapes `key` as a JSON Pointer segment.
pub(crate) fn escape_segment(key: &str) -> Cow<'_, str> {
    if key.contains(['~', '/']) {
        key.replace('~', "~0").replace('/', "~1").into()
    } else {
        key.into()
    }
}

/// Appends `key` to the JSON Pointer `path`.
pub(crate) fn push_segment(path: &mut String, key: &str) {
    path.push('/');
    path.push_str(&escape_segment(key));
}

/// The unescaped segments of the JSON Pointer `path`.
pub(crate) fn iter_segments(path: &str) -> impl Iterator<Item = Cow<'_, str>> {
    path.split('/').skip(1).map(|segment| {
        if segment.contains('~') {
            segment.replace("~1", "/").replace("~0", "~").into()
        } else {
            segment.into()
        }
    })
}

/// Whether `path` is `ancestor` or a descendant of it.
pub(crate) fn is_within_path(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor)
        .is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('/'))
}
