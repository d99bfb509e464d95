//! The `images` transformer.

use std::collections::HashMap;

use regex::Regex;
use serde_json::Value;

use super::directory::KustomizationDirectory;
use super::enumerate_field_paths;
use super::fields::{MissingFields, visit_fields};
use super::resource::KustomizeResource;
use super::spec::ImageRewriteSpec;
use crate::manifest::ManifestError;

pub(crate) fn transform_images(
    directory: &KustomizationDirectory<'_>,
    resources: &mut [KustomizeResource],
) -> Result<(), ManifestError> {
    let rules = enumerate_field_paths("images", &directory.spec.images)
        .map(|(field, image)| {
            ImageRewriteRule::new(image).map_err(|_| {
                directory.create_error(&field, "name is not a valid regular expression")
            })
        })
        .collect::<Result<Vec<_>, _>>()?;
    if rules.is_empty() {
        return Ok(());
    }
    let mut cache = HashMap::new();
    let rewrite = &mut |image: &mut Value| {
        if let Value::String(image) = image {
            let apply_rules = |image: &String| {
                rules
                    .iter()
                    .fold(image.clone(), |image, rule| rule.rewrite_image(image))
            };
            *image = cache
                .entry(std::mem::take(image))
                .or_insert_with_key(apply_rules)
                .clone();
        }
    };
    for resource in resources
        .iter_mut()
        .filter(|resource| resource.id.kind != "CustomResourceDefinition")
    {
        visit_container_images(&mut resource.object, rewrite);
        for pod in ["spec", "spec/template/spec"] {
            visit_fields(&mut resource.object, pod, MissingFields::Skip, &mut |pod| {
                visit_fields(
                    pod,
                    "volumes[]/image/reference",
                    MissingFields::Skip,
                    rewrite,
                );
                // Kustomize converts a null `initContainers` to an empty list.
                visit_fields(pod, "initContainers[]", MissingFields::Skip, &mut |_| {});
            });
        }
    }
    Ok(())
}

/// Visits container lists at any depth, which includes those of custom kinds.
fn visit_container_images(node: &mut Value, rewrite: &mut impl FnMut(&mut Value)) {
    match node {
        Value::Array(items) => {
            for item in items {
                visit_container_images(item, rewrite);
            }
        }
        Value::Object(map) => {
            for (key, child) in map {
                visit_container_images(child, rewrite);
                if let ("containers" | "initContainers", Value::Array(containers)) =
                    (key.as_str(), child)
                {
                    for image in containers
                        .iter_mut()
                        .filter_map(|container| container.get_mut("image"))
                    {
                        rewrite(image);
                    }
                }
            }
        }
        _ => {}
    }
}

struct ImageRewriteRule<'a> {
    image: &'a ImageRewriteSpec,
    /// `None` if `.` is the only metacharacter in the name, which is then matched without a regex.
    pattern: Option<Regex>,
}

impl<'a> ImageRewriteRule<'a> {
    fn new(image: &'a ImageRewriteSpec) -> Result<Self, regex::Error> {
        let is_simple = image
            .name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"./-_".contains(&byte));
        let pattern = (!is_simple).then(|| {
            Regex::new(&format!(
                r"^{}(:[\w.{{}}-]*)?(@sha256:[\w.{{}}-]*)?$",
                image.name
            ))
        });
        Ok(Self {
            image,
            pattern: pattern.transpose()?,
        })
    }

    fn matches_image(&self, image: &str) -> bool {
        if let Some(pattern) = &self.pattern {
            return pattern.is_match(image);
        }
        let name = &self.image.name;
        let Some((prefix, suffix)) = image.split_at_checked(name.len()) else {
            return false;
        };
        let is_valid_tag = |text: &str| {
            text.bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_.{}-".contains(&byte))
        };
        name.bytes()
            .zip(prefix.bytes())
            .all(|(expected, actual)| expected == actual || expected == b'.')
            && {
                let (tag, digest) = suffix.split_once("@sha256:").unwrap_or((suffix, ""));
                is_valid_tag(digest)
                    && (tag.is_empty() || tag.strip_prefix(':').is_some_and(is_valid_tag))
            }
    }

    fn rewrite_image(&self, image: String) -> String {
        if !self.matches_image(&image) {
            return image;
        }
        let ImageRewriteSpec {
            new_name,
            new_tag,
            digest,
            ..
        } = self.image;
        // A colon before the first slash separates the registry port.
        let path_start = image.find('/').unwrap_or_default();
        let (name, version) = image.split_at(
            image[path_start..]
                .find([':', '@'])
                .map_or(image.len(), |offset| path_start + offset),
        );
        let name = if new_name.is_empty() { name } else { new_name };
        match (new_tag.as_str(), digest.as_str()) {
            ("", "") => format!("{name}{version}"),
            (tag, "") => format!("{name}:{tag}"),
            ("", digest) => format!("{name}@{digest}"),
            (tag, digest) => format!("{name}:{tag}@{digest}"),
        }
    }
}
