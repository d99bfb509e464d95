//! The templates that a command's arguments select.

use anyhow::{Context, bail, ensure};
use indexmap::IndexSet;

use crate::api;
use crate::api::decode::get_decode_error;
use crate::api::object::{GroupKind, ObjectKey, escape_control_chars};
use crate::cli::clients;
use crate::cli::connection::ConnectionArgs;
use crate::cli::objects::lookup::{ObjectDetail, read_object};
use crate::cli::objects::resource_args;
use crate::cli::preview::live::NamespaceScope;
use crate::preview::is_binding_name_of;
use crate::propagation::plan::{PlanContext, ResourceTemplate};
use crate::runtime::client::{Client, ListQuery, ServedResource};

/// Selects templates by key, by kind, or all.
pub(crate) struct TemplateSelection {
    /// Empty for all namespaces.
    pub(crate) namespace: String,
    pub(crate) named_keys: IndexSet<ObjectKey>,
    kinds: Vec<GroupKind>,
}

impl TemplateSelection {
    pub(crate) fn from_keys(keys: Vec<ObjectKey>) -> Self {
        Self {
            namespace: String::new(),
            named_keys: keys.into_iter().collect(),
            kinds: Vec::new(),
        }
    }

    /// Parses kubectl-style `arguments`. Names resolve in the default namespace; a selection
    /// without names covers all namespaces unless `--namespace` is set.
    pub(crate) async fn from_arguments(
        arguments: &[String],
        connection_args: &ConnectionArgs,
        hub: &Client,
    ) -> anyhow::Result<Self> {
        let mut selection = Self {
            namespace: connection_args.namespace.clone().unwrap_or_default(),
            ..Self::from_keys(Vec::new())
        };
        if arguments.is_empty() {
            return Ok(selection);
        }
        let discovery = clients::discover_hub_resources(hub).await?;
        for resource_args::ResourceArg { kind, name } in
            resource_args::parse_resource_args(arguments)?
        {
            let resources = resource_args::resolve_kind(&discovery, &kind);
            ensure!(!resources.is_empty(), "the hub serves no kind {kind:?}");
            for resource in resources {
                let namespace = if resource.namespaced {
                    hub.default_namespace()
                } else {
                    ""
                };
                match &name {
                    Some(name) => {
                        _ = selection.named_keys.insert(ObjectKey::from_group_kind(
                            resource.group_kind(),
                            namespace,
                            name,
                        ))
                    }
                    None => selection.kinds.push(resource.group_kind()),
                }
            }
        }
        if !selection.named_keys.is_empty() {
            hub.default_namespace().clone_into(&mut selection.namespace);
        }
        Ok(selection)
    }

    /// Returns the namespaces that must be planned for this selection.
    pub(crate) fn to_namespace_scope(&self) -> NamespaceScope {
        match (self.named_keys.is_empty(), self.namespace.as_str()) {
            (true, "") => NamespaceScope::All,
            (true, namespace) => NamespaceScope::from_namespaces([namespace]),
            (false, _) => {
                NamespaceScope::from_namespaces(self.named_keys.iter().map(ObjectKey::namespace))
            }
        }
    }

    pub(crate) fn list_named_keys(&self) -> Vec<ObjectKey> {
        self.named_keys.iter().cloned().collect()
    }

    /// Whether the binding `key` can belong to a selected template, judged by its name alone.
    pub(crate) fn may_contain_binding(&self, key: &ObjectKey) -> bool {
        if self.named_keys.is_empty() {
            return self.namespace.is_empty() || self.namespace == key.namespace();
        }
        (self.named_keys.iter()).any(|template| is_binding_name_of(key, template))
    }

    /// Returns whether the selection has no kind filter.
    pub(crate) fn has_every_kind(&self) -> bool {
        self.kinds.is_empty()
    }

    /// Returns whether objects of `resource` can match, for a selection without `named_keys`.
    pub(crate) fn has_kind(&self, resource: &ServedResource) -> bool {
        (resource.namespaced || self.namespace.is_empty())
            && (self.has_every_kind() || self.kinds.contains(&resource.group_kind()))
    }

    pub(crate) fn contains_template(&self, template: &ObjectKey) -> bool {
        if !self.named_keys.is_empty() {
            return self.named_keys.contains(template);
        }
        (self.namespace.is_empty() || self.namespace == template.namespace())
            && (self.kinds.is_empty() || self.kinds.contains(template.group_kind()))
    }
}

/// Reads the policies and Clusters that determine claims in `namespace`, skipping forbidden lists.
pub(crate) async fn read_policy_match_inputs(
    hub: &Client,
    namespace: &str,
) -> anyhow::Result<PlanContext> {
    let mut context = PlanContext::default();
    for kind in [
        api::PROPAGATION_POLICY,
        api::CLUSTER_PROPAGATION_POLICY,
        api::CLUSTER,
    ] {
        let query = ListQuery {
            namespace: namespace.to_owned(),
            ..ListQuery::new(kind)
        };
        let objects = match hub.list_objects(&query).await {
            Err(error) if error.is_forbidden() => continue,
            result => result.with_context(|| format!("cannot list the hub's {}", kind.plural))?,
        };
        for object in &objects {
            // An invalid policy is inserted despite the error.
            let _ = context.insert_object(object);
        }
    }
    Ok(context)
}

/// Fails unless `unbound` is empty, with the reason why each of these objects has no binding.
pub(crate) async fn reject_unbound_objects(
    hub: &Client,
    unbound: impl IntoIterator<Item = &ObjectKey>,
) -> anyhow::Result<()> {
    let unbound: Vec<&ObjectKey> = unbound.into_iter().collect();
    if unbound.is_empty() {
        return Ok(());
    }
    let discovery = clients::discover_hub_resources(hub).await?;
    let context = read_policy_match_inputs(hub, hub.default_namespace()).await?;
    let mut lines = Vec::new();
    for key in unbound {
        let resource = discovery
            .find_preferred(key.group_kind())
            .with_context(|| format!("the hub serves no kind {}", key.kind()))?;
        let object = read_object(hub, resource, key, ObjectDetail::Full)
            .await
            .with_context(|| format!("{key} has no binding, and cannot be read"))?;
        let reason = match object.as_ref().and_then(get_decode_error) {
            Some(error) => error.to_string(),
            None => context.describe_missing_binding(object.map(ResourceTemplate::new).as_ref()),
        };
        lines.push(escape_control_chars(&format!(
            "{key} is not propagated: {reason}"
        )));
    }
    bail!("{}", lines.join("\n"))
}
