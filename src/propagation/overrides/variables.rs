//! Expands `${cluster.*}` variables in the overriders of a rule.

use std::convert::Infallible;

use serde_json::Value;

use crate::api::cluster::Cluster;
use crate::api::overrides::{OverrideRule, OverriderSet};
use crate::api::pointer::escape_segment;
pub(crate) use crate::api::variables::{VARIABLE_PREFIX, resolve_variable};
use crate::api::variables::{require_variable, substitute_variables};

/// The list of variables, for error messages.
pub(crate) const SUPPORTED_VARIABLES: &str =
    "cluster.name, cluster.region, cluster.provider, cluster.labels.KEY or cluster.annotations.KEY";
/// The limit on the text that one rule's variables insert, which is the API server's object limit.
const MAX_EXPANDED_BYTES: usize = 3 << 20;

/// Whether `name` is one of [`SUPPORTED_VARIABLES`].
pub(crate) fn is_known_variable(name: &str) -> bool {
    let has_key_after = |prefix| {
        name.strip_prefix(prefix)
            .is_some_and(|key: &str| !key.is_empty())
    };
    matches!(name, "cluster.name" | "cluster.region" | "cluster.provider")
        || has_key_after("cluster.labels.")
        || has_key_after("cluster.annotations.")
}

/// The sorted names of the variables that `rule` references. See [`substitute_variables`].
pub(crate) fn list_rule_variables(rule: &OverrideRule) -> Vec<String> {
    let mut names = Vec::new();
    if rule.variables {
        let Ok(()) = visit_strings::<Infallible>(&mut rule.overriders.clone(), &mut |text, _| {
            names.extend(list_variable_names(text));
            Ok(())
        });
    }
    names.sort();
    names.dedup();
    names
}

/// The names of the variables in `text`, in order.
pub(crate) fn list_variable_names(text: &str) -> Vec<String> {
    let mut names = Vec::new();
    let Ok(()) = substitute_variables::<Infallible>(&mut text.to_owned(), |name, _| {
        names.push(name.to_owned());
        Ok(())
    });
    names
}

/// Returns `overriders` with each variable replaced by its value for `cluster`.
pub(crate) fn expand_variables(
    overriders: &OverriderSet,
    cluster: &Cluster,
) -> Result<OverriderSet, String> {
    let mut expanded = overriders.clone();
    let mut inserted_bytes = 0;
    visit_strings(&mut expanded, &mut |text, context| {
        substitute_variables(text, |name, output| {
            let value = require_variable(name, cluster)?;
            inserted_bytes += value.len();
            if inserted_bytes > MAX_EXPANDED_BYTES {
                return Err("the variables expand to more than 3 MiB".to_owned());
            }
            output.push_str(&match context {
                StringContext::JsonPointer => escape_segment(value),
                StringContext::Text => value.into(),
            });
            Ok(())
        })
    })?;
    Ok(expanded)
}

/// The syntax of a string in an overrider, which determines how values are escaped in it.
#[derive(Clone, Copy)]
enum StringContext {
    JsonPointer,
    Text,
}

type StringVisitor<'a, E> = dyn FnMut(&mut String, StringContext) -> Result<(), E> + 'a;

/// Calls `visit` with every string in `overriders`, except for map keys.
fn visit_strings<E>(overriders: &mut OverriderSet, visit: &mut StringVisitor<E>) -> Result<(), E> {
    let mut texts = Vec::new();
    let mut pointers = Vec::new();
    let mut values: Vec<&mut Value> = overriders.merge.iter_mut().collect();
    for image in &mut overriders.image_overrider {
        pointers.extend(
            image
                .predicate
                .as_mut()
                .map(|predicate| &mut predicate.path),
        );
        texts.extend(image.container_names.iter_mut().chain([&mut image.value]));
    }
    for overrider in overriders
        .command_overrider
        .iter_mut()
        .chain(&mut overriders.args_overrider)
    {
        texts.extend(
            overrider
                .value
                .iter_mut()
                .chain([&mut overrider.container_name]),
        );
    }
    for env in &mut overriders.env_overrider {
        texts.push(&mut env.container_name);
        for variable in &mut env.value {
            texts.extend(variable.value.iter_mut().chain([&mut variable.name]));
            values.extend(&mut variable.value_from);
        }
    }
    for metadata in overriders
        .labels_overrider
        .iter_mut()
        .chain(&mut overriders.annotations_overrider)
    {
        texts.extend(metadata.value.values_mut());
    }
    for field in &mut overriders.field_overrider {
        pointers.push(&mut field.field_path);
        for operation in field.json.iter_mut().chain(&mut field.yaml) {
            pointers.push(&mut operation.sub_path);
            values.push(&mut operation.value);
        }
    }
    for plaintext in &mut overriders.plaintext {
        pointers.push(&mut plaintext.path);
        values.push(&mut plaintext.value);
        if let Some(source) = &mut plaintext.value_from {
            let reference = &mut source.secret_key_ref;
            texts.extend([&mut reference.name, &mut reference.key]);
        }
    }
    while let Some(value) = values.pop() {
        match value {
            Value::String(text) => texts.push(text),
            Value::Array(items) => values.extend(items),
            Value::Object(map) => values.extend(map.values_mut()),
            _ => {}
        }
    }
    for text in pointers {
        visit(text, StringContext::JsonPointer)?;
    }
    for text in texts {
        visit(text, StringContext::Text)?;
    }
    Ok(())
}
