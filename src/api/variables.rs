//! Expands `${cluster.*}` variables. Any other `${...}` is preserved, since shell scripts use that
//! syntax, and `$${cluster.` is an escape.

use super::cluster::Cluster;
use super::labels::LAST_APPLIED;

/// The prefix of every variable reference.
pub(crate) const VARIABLE_PREFIX: &str = "${cluster.";

/// The value of the variable `name` for `cluster`, if it is set.
pub(crate) fn resolve_variable<'a>(name: &str, cluster: &'a Cluster) -> Option<&'a str> {
    let filter_non_empty = |field: &'a String| Some(field).filter(|text| !text.is_empty());
    let value = match name.strip_prefix("cluster.")? {
        "name" => Some(&cluster.name),
        "region" => filter_non_empty(&cluster.spec.region),
        "provider" => filter_non_empty(&cluster.spec.provider),
        map_and_key => match map_and_key.split_once('.')? {
            ("labels", key) => cluster.labels.get(key),
            // The last-applied annotation contains `spec.proxyURL`, which can have credentials.
            ("annotations", key) if key != LAST_APPLIED => cluster.annotations.get(key),
            _ => None,
        },
    };
    value.map(String::as_str)
}

/// Like [`resolve_variable`], but an unset variable is an error.
pub(crate) fn require_variable<'a>(name: &str, cluster: &'a Cluster) -> Result<&'a str, String> {
    resolve_variable(name, cluster).ok_or_else(|| format!("${{{name}}} is unset for this cluster"))
}

/// Returns the object name `name` with each variable replaced by its value for `cluster`.
pub(crate) fn expand_name(name: &str, cluster: &Cluster) -> Result<String, String> {
    const MAX_NAME_BYTES: usize = 253;
    let mut expanded = name.to_owned();
    substitute_variables(&mut expanded, |variable, output| {
        output.push_str(require_variable(variable, cluster)?);
        if output.len() > MAX_NAME_BYTES {
            return Err(format!(
                "the name expands to more than {MAX_NAME_BYTES} bytes"
            ));
        }
        Ok(())
    })?;
    Ok(expanded)
}

/// Calls `write` for each variable in `text`, in one pass, so that values are not expanded
/// recursively. An unclosed reference is passed as the unknown name `cluster.`.
pub(crate) fn substitute_variables<E>(
    text: &mut String,
    mut write: impl FnMut(&str, &mut String) -> Result<(), E>,
) -> Result<(), E> {
    if !text.contains(VARIABLE_PREFIX) {
        return Ok(());
    }
    let mut output = String::with_capacity(text.len());
    let mut remainder = text.as_str();
    while let Some(start) = remainder.find(VARIABLE_PREFIX) {
        let prefix = &remainder[..start];
        let reference = &remainder[start + "${".len()..];
        output.push_str(prefix);
        if prefix.ends_with('$') {
            output.push('{');
            remainder = reference;
        } else {
            let (name, suffix) = reference.split_once('}').unwrap_or(("cluster.", ""));
            write(name, &mut output)?;
            remainder = suffix;
        }
    }
    *text = output + remainder;
    Ok(())
}
