//! Evaluates the `target` selector of a patch.

use regex::Regex;
use serde_json::Value;

use super::resource::{KustomizeResource, ResourceNameIndex};
use super::spec::PatchTarget;

/// Returns the indexes of the `resources` that `target` selects. A name or namespace matches
/// either its original or its current value.
pub(crate) fn select_resources(
    target: &PatchTarget,
    resources: &[KustomizeResource],
    name_index: &ResourceNameIndex,
) -> Result<Vec<usize>, String> {
    let group = TargetPattern::new(&target.group)?;
    let version = TargetPattern::new(&target.version)?;
    let kind = TargetPattern::new(&target.kind)?;
    let namespace = TargetPattern::new(&target.namespace)?;
    let name = TargetPattern::new(&target.name)?;
    let labels = parse_requirements(&target.label_selector)?;
    let annotations = parse_requirements(&target.annotation_selector)?;
    let mut indexes = match name {
        TargetPattern::Exact(name) => name_index.get(name).to_vec(),
        _ => (0..resources.len()).collect(),
    };
    indexes.retain(|&index| {
        let resource @ KustomizeResource { id, object, .. } = &resources[index];
        kind.is_match(&id.kind)
            && group.is_match(id.get_group())
            && version.is_match(id.get_version())
            && (name.is_match(&id.name) || name.is_match(&resource.get_original_id().name))
            && (namespace.is_match(id.get_effective_namespace())
                || namespace.is_match(resource.get_original_id().get_effective_namespace()))
            && !object.is_null()
            && labels
                .iter()
                .all(|requirement| requirement.is_satisfied_by(&object["metadata"]["labels"]))
            && annotations
                .iter()
                .all(|requirement| requirement.is_satisfied_by(&object["metadata"]["annotations"]))
    });
    Ok(indexes)
}

enum TargetPattern<'a> {
    Any,
    Exact(&'a str),
    Regex(Regex),
}

impl<'a> TargetPattern<'a> {
    fn new(text: &'a str) -> Result<Self, String> {
        Ok(match text {
            "" => Self::Any,
            _ if text
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') =>
            {
                Self::Exact(text)
            }
            _ => Self::Regex(
                Regex::new(&format!("^(?:{text})$"))
                    .map_err(|_| format!("{text:?} is not a valid regular expression"))?,
            ),
        })
    }

    fn is_match(&self, text: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Exact(expected) => *expected == text,
            Self::Regex(pattern) => pattern.is_match(text),
        }
    }
}

struct TargetRequirement<'a> {
    key: &'a str,
    /// If empty, only the existence of `key` is tested.
    values: Vec<&'a str>,
    negated: bool,
}

impl<'a> TargetRequirement<'a> {
    fn from_expression(text: &'a str) -> Option<Self> {
        let (key, values, negated) = if let Some((key_and_operator, list)) = text.split_once('(') {
            let (key, operator) = key_and_operator.trim_end().rsplit_once(' ')?;
            let negated = ["in", "notin"]
                .iter()
                .position(|candidate| *candidate == operator)?
                == 1;
            (
                key,
                list.strip_suffix(')')?.split(',').map(str::trim).collect(),
                negated,
            )
        } else if let Some((key, value)) = text.split_once('=') {
            (
                key.trim_end_matches('!'),
                vec![value.trim_start_matches('=').trim()],
                key.ends_with('!'),
            )
        } else {
            (
                text.trim_start_matches('!'),
                Vec::new(),
                text.starts_with('!'),
            )
        };
        let key = key.trim();
        let is_valid_key = !key.is_empty()
            && key
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
        is_valid_key.then_some(Self {
            key,
            values,
            negated,
        })
    }

    fn is_satisfied_by(&self, map: &Value) -> bool {
        map[self.key]
            .as_str()
            .is_some_and(|value| self.values.is_empty() || self.values.contains(&value))
            != self.negated
    }
}

/// Parses a selector such as `app=web,tier in (a,b),!canary`.
fn parse_requirements(selector: &str) -> Result<Vec<TargetRequirement<'_>>, String> {
    let mut in_list = false;
    let expressions = selector.split(|character| {
        in_list = (in_list || character == '(') && character != ')';
        character == ',' && !in_list
    });
    let requirements = expressions
        .map(str::trim)
        .filter(|expression| !expression.is_empty())
        .map(TargetRequirement::from_expression);
    requirements
        .collect::<Option<_>>()
        .ok_or_else(|| format!("{selector:?} is not a valid label selector"))
}
