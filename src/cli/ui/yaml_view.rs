//! Lays out a template beside a manifest, with the rule that set each changed line.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::route::build_link;
use crate::api::labels::LAST_APPLIED;
use crate::api::pointer::push_segment;
use crate::manifest::to_yaml;
use crate::preview::diff::mask_object;
use crate::preview::explain::{FieldHistory, SourceRef, format_dotted_path};
use crate::propagation::interpreter::strip_server_fields;
use crate::propagation::overrides::changes::{format_item_segment, has_unique_names};
use crate::propagation::overrides::remove_override_annotations;

const MAX_LINE_COUNT: usize = 2000;

/// A line of YAML, and the named path of its field.
struct YamlLine {
    path: String,
    text: String,
}

/// Appends the path of each line that `to_yaml` writes for the children of `value`.
fn collect_line_paths(value: &Value, path: &str, paths: &mut Vec<String>) {
    let has_children = |child: &Value| {
        child.as_object().is_some_and(|map| !map.is_empty())
            || child.as_array().is_some_and(|items| !items.is_empty())
    };
    let children: Vec<(String, &Value)> = match value {
        Value::Object(map) => map
            .iter()
            .map(|(key, child)| (key.clone(), child))
            .collect(),
        Value::Array(items) if has_unique_names(items) => items
            .iter()
            .map(|item| (format_item_segment(item), item))
            .collect(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(index, item)| (index.to_string(), item))
            .collect(),
        _ => Vec::new(),
    };
    for (segment, child) in children {
        if paths.len() > MAX_LINE_COUNT {
            return;
        }
        let mut child_path = path.to_owned();
        push_segment(&mut child_path, &segment);
        let own_lines = match (value.is_object(), has_children(child)) {
            (true, true) => to_yaml(&json!({segment: 0})),
            (true, false) => to_yaml(&json!({segment: child})),
            (false, true) => String::new(),
            (false, false) => to_yaml(&json!([child])),
        };
        paths.extend(own_lines.lines().map(|_| child_path.clone()));
        collect_line_paths(child, &child_path, paths);
    }
}

/// Formats `object` without Secret values and server fields.
fn list_masked_lines(mut object: Value) -> Vec<YamlLine> {
    strip_server_fields(&mut object);
    remove_override_annotations(&mut object);
    if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
        annotations.remove(LAST_APPLIED);
    }
    mask_object(&mut object);
    let mut paths = Vec::new();
    collect_line_paths(&object, "", &mut paths);
    let yaml = to_yaml(&object);
    let lines = paths.into_iter().zip(yaml.lines()).take(MAX_LINE_COUNT + 1);
    lines
        .map(|(path, text)| YamlLine {
            path,
            text: text.to_owned(),
        })
        .collect()
}

/// Pairs the lines that have the same path. A line without a counterpart gets its own row.
fn align_lines<'a>(left: &'a [YamlLine], right: &'a [YamlLine]) -> Vec<[Option<&'a YamlLine>; 2]> {
    let [left_paths, right_paths] =
        [left, right].map(|lines| lines.iter().map(|line| &line.path).collect::<HashSet<_>>());
    let (mut left, mut right) = (left.iter().peekable(), right.iter().peekable());
    let mut rows = Vec::new();
    let mut previous_path = "";
    loop {
        let row = match (left.peek().copied(), right.peek().copied()) {
            (None, None) => return rows,
            (Some(old), Some(new)) if old.path == new.path => [left.next(), right.next()],
            (Some(old), _) if !right_paths.contains(&old.path) || old.path == previous_path => {
                [left.next(), None]
            }
            (_, Some(new)) if !left_paths.contains(&new.path) || new.path == previous_path => {
                [None, right.next()]
            }
            _ => [left.next(), right.next()],
        };
        previous_path = row[0].or(row[1]).map_or("", |line| &line.path);
        rows.push(row);
    }
}

/// Describes a policy, a rule or a stage such as `placement`.
pub(super) fn describe_source(source: &SourceRef) -> Value {
    let link = source.target.as_ref().map(|(key, _)| build_link(key));
    let rule = source.target.as_ref().and_then(|(_, rule)| *rule);
    json!({"name": source.name, "reason": source.reason, "link": link, "rule": rule})
}

pub(super) fn describe_field(history: &FieldHistory) -> Value {
    let writes = history.writes.iter().map(|write| {
        json!({
            "source": describe_source(&write.source),
            "value": write.value.as_ref().map(Value::to_string),
            "isEffective": write.is_effective,
        })
    });
    json!({"field": history.field, "initial": history.template.as_ref().map(Value::to_string), "writes": Vec::from_iter(writes)})
}

/// Finds the history of the named path `path`, or of its nearest parent that has one.
fn find_history<'a>(fields: &'a [FieldHistory], path: &str) -> Option<&'a FieldHistory> {
    let parents = std::iter::successors(Some(path), |path| Some(path.rsplit_once('/')?.0));
    parents
        .map(format_dotted_path)
        .find_map(|field| fields.iter().find(|history| history.field == field))
}

/// Builds the rows of the two panes. `manifest_fields` is set if `manifest` is one of the objects that
/// `template` renders, whose lines are unrelated to the template's.
pub(super) fn build_comparison(
    template: Value,
    manifest: Value,
    template_fields: &[FieldHistory],
    manifest_fields: Option<&[FieldHistory]>,
) -> Value {
    let (left, right) = (list_masked_lines(template), list_masked_lines(manifest));
    let rows = match manifest_fields {
        None => align_lines(&left, &right),
        Some(_) => (0..left.len().max(right.len()))
            .map(|index| [left.get(index), right.get(index)])
            .collect(),
    };
    let fields = [template_fields, manifest_fields.unwrap_or(template_fields)];
    let mut previous_paths = ["", ""];
    let mut described_rows = Vec::new();
    for row in rows.iter().take(MAX_LINE_COUNT) {
        let cells = [0, 1].map(|side| {
            let line = row[side]?;
            let history = find_history(fields[side], &line.path);
            let path = history.map_or("", |history| &history.field);
            // Only the first line of a field has the link.
            let is_first_line = std::mem::replace(&mut previous_paths[side], path) != path;
            let write = history.filter(|_| is_first_line).and_then(|history| history.writes.last());
            Some(json!({"text": line.text, "isChanged": history.is_some(), "source": write.map(|write| describe_source(&write.source))}))
        });
        described_rows.push(json!(cells));
    }
    json!({"rows": described_rows, "isAligned": manifest_fields.is_none(), "isTruncated": rows.len() > MAX_LINE_COUNT})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_has_the_path_of_its_field() {
        let object =
            json!({"a": [{"name": "x", "script": "1\n2\n"}], "b": [[1], {}], "c": {"d/e": []}});
        let lines = list_masked_lines(object);
        let actual: Vec<_> = lines
            .iter()
            .map(|line| (&*line.path, line.text.trim()))
            .collect();
        let expected = [
            ("/a", "a:"),
            ("/a/[x]/name", "- name: x"),
            ("/a/[x]/script", "script: |"),
            ("/a/[x]/script", "1"),
            ("/a/[x]/script", "2"),
            ("/b", "b:"),
            ("/b/0/0", "- - 1"),
            ("/b/1", "- {}"),
            ("/c", "c:"),
            ("/c/d~1e", "d/e: []"),
        ];
        assert_eq!(actual, expected);
    }

    #[test]
    fn added_and_removed_fields_get_their_own_rows() {
        let left = list_masked_lines(json!({"a": 1, "b": "1\n2\n", "d": 1}));
        let right = list_masked_lines(json!({"b": "1", "c": 1, "d": 2}));
        let rows = align_lines(&left, &right);
        let actual: Vec<_> = rows
            .iter()
            .map(|row| row.map(|line| line.map_or("", |line| &line.path)))
            .collect();
        assert_eq!(
            actual,
            [
                ["/a", ""],
                ["/b", "/b"],
                ["/b", ""],
                ["/b", ""],
                ["", "/c"],
                ["/d", "/d"]
            ]
        );
    }

    #[test]
    fn comparison_has_no_secret_value() {
        let metadata = json!({"name": "db", "annotations": {"example.test/original": "hunter2"}});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {"a": "hunter2"}, "stringData": {"b": "hunter2"}});
        let text = build_comparison(secret.clone(), secret, &[], None).to_string();
        assert!(
            text.contains("stringData") && !text.contains("hunter2"),
            "{text}"
        );
    }
}
