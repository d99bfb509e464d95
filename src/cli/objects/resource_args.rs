//! Parses and resolves `KIND` and `KIND/NAME` arguments, with kubectl's syntax.

use anyhow::{bail, ensure};

use crate::api;
use crate::api::object::get_api_group;
use crate::runtime::client::{DiscoveredResource, DiscoveryResult, ServedResource};

/// An unresolved kind, and an object name. `None` selects all objects of the kind.
pub(crate) struct ResourceArg {
    pub(crate) kind: String,
    pub(crate) name: Option<String>,
}

/// Parses `KIND[,KIND...] [NAME...]` or `KIND/NAME...`.
pub(crate) fn parse_resource_args(arguments: &[String]) -> anyhow::Result<Vec<ResourceArg>> {
    let build_argument = |kind: &str, name: Option<&str>| {
        ensure!(
            !kind.is_empty() && name != Some(""),
            "KIND and NAME must not be empty"
        );
        Ok(ResourceArg {
            kind: kind.to_owned(),
            name: name.map(str::to_owned),
        })
    };
    if arguments.iter().any(|argument| argument.contains('/')) {
        let split = |argument: &String| match argument.split_once('/') {
            Some((kind, name)) => build_argument(kind, Some(name)),
            None => bail!(
                "argument {argument:?} has no KIND/ prefix: use either KIND NAME... or \
                 KIND/NAME..., not both"
            ),
        };
        return arguments.iter().map(split).collect();
    }
    let Some((kinds, names)) = arguments.split_first() else {
        return Ok(Vec::new());
    };
    let names: Vec<_> = if names.is_empty() {
        vec![None]
    } else {
        names.iter().map(|name| Some(name.as_str())).collect()
    };
    kinds
        .split(',')
        .flat_map(|kind| names.iter().map(move |name| build_argument(kind, *name)))
        .collect()
}

/// Resolves `kind_argument`, such as `deploy` or `deployments.v1.apps`, to one resource, or else to
/// the resources of the category with that name. Empty if neither exists.
pub(crate) fn resolve_kind(
    discovery: &DiscoveryResult,
    kind_argument: &str,
) -> Vec<ServedResource> {
    let kind_argument = kind_argument.to_lowercase();
    let (base_name, qualifier) = kind_argument
        .split_once('.')
        .map_or((kind_argument.as_str(), None), |(base_name, suffix)| {
            (base_name, Some(suffix))
        });
    let is_named = |DiscoveredResource {
                        resource,
                        aliases,
                        is_preferred,
                        ..
                    }: &&DiscoveredResource| {
        let group = get_api_group(&resource.api_version);
        let version = resource.api_version.rsplit('/').next().unwrap_or_default();
        let matches_qualifier = qualifier.is_none_or(|text| text == group) && *is_preferred
            || qualifier.and_then(|text| text.split_once('.')) == Some((version, group));
        matches_qualifier
            && (resource.plural == base_name
                || resource.kind.eq_ignore_ascii_case(base_name)
                || aliases.iter().any(|alias| alias == base_name))
    };
    // The database kind is also named Cluster and sorts first; prefer the member Cluster.
    let is_database = |served: &&DiscoveredResource| {
        served.resource.group_kind() == api::DATABASE.to_group_kind()
    };
    if let Some(served) = discovery
        .resources
        .iter()
        .filter(is_named)
        .min_by_key(is_database)
    {
        return vec![served.resource.clone()];
    }
    let category_resources = discovery
        .resources
        .iter()
        .filter(|served| served.is_preferred && served.categories.contains(&kind_argument));
    category_resources
        .map(|served| served.resource.clone())
        .collect()
}

/// Finds the resource with exactly this `api_version` and `kind`.
pub(crate) fn find_resource<'a>(
    discovery: &'a DiscoveryResult,
    api_version: &str,
    kind: &str,
) -> Option<&'a ServedResource> {
    let mut resources = discovery.resources.iter().map(|served| &served.resource);
    resources.find(|resource| resource.api_version == api_version && resource.kind == kind)
}

/// Iterates the preferred version of each resource that supports list and delete, except Events.
pub(crate) fn iter_deletable_resources(
    discovery: &DiscoveryResult,
) -> impl Iterator<Item = &ServedResource> {
    let supports_verb =
        |served: &DiscoveredResource, verb| served.verbs.iter().any(|allowed| allowed == verb);
    let is_deletable = move |served: &&DiscoveredResource| {
        served.is_preferred && supports_verb(served, "list") && supports_verb(served, "delete")
    };
    discovery
        .resources
        .iter()
        .filter(is_deletable)
        .map(|served| &served.resource)
        .filter(|resource| resource.plural != "events")
}

/// Formats a name as kubectl does, such as `deployment.apps/web`.
pub(crate) fn format_qualified_name(resource: &ServedResource, name: &str) -> String {
    let kind = format!(
        "{}.{}",
        resource.kind.to_lowercase(),
        get_api_group(&resource.api_version)
    );
    format!("{}/{name}", kind.trim_end_matches('.'))
}
