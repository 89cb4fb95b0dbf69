"""Several views of each image, from one decoding of its file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.parsers.image import Image, config_of
from flowlayers.parsers.image_batch import parse_views, reseeded
from flowlayers.stream.interfaces import Context, DataLayer, Parser, Transform, transform_of
from flowlayers.stream.rows import Rows

_DECODING_SETTINGS = ("field", "value_range", "max_pixels")


@dataclass(frozen=True, eq=False)
class Views(Parser):
    """Writes a field for each name in `views`, as its `Image` would, but decodes each file only once.

    The random draws of a view depend on its name, so one `Image` may serve several. A view's masks, targets, boxes and
    keypoints go to the fields "view.field", such as "first.mask".
    """

    views: Mapping[str, Image]

    def __post_init__(self) -> None:
        views = dict(self.views) if isinstance(self.views, Mapping) else {}
        if not views or not all(isinstance(name, str) and isinstance(view, Image) for name, view in views.items()):
            raise SettingError(
                "Views takes an Image for each field to write, as in Views({'first': crop, 'second': crop}), "
                f"not {self.views!r:.80}"
            )
        for name, view in views.items():
            if view.to not in (None, name):
                raise SettingError(f"the view {name!r} is written to the field of that name; leave out to={view.to!r}")
        for setting in _DECODING_SETTINGS:
            if len(values := {getattr(config_of(view), setting) for view in views.values()}) > 1:
                found = " and ".join(sorted(map(repr, values)))
                raise SettingError(f"views share one decoding, so they need the same {setting}=, not {found}")
        object.__setattr__(self, "views", {name: replace(view, to=name) for name, view in views.items()})

    def __transform__(self) -> Transform:
        fields = {to: field for name in self.views for to, field in self._fields(name).items()}
        return Transform(self._parse, self._signature, fields, self._describe_preprocessing)

    def _fields(self, name: str) -> dict[str, str]:
        """Maps each field that a view writes to the one that it reads."""
        config = config_of(self.views[name])
        return {name: config.field} | {f"{name}.{field}": field for field in config.annotations}

    def _parse(self, rows: Rows, context: Context) -> None:
        copies = {name: Rows(rows.count, dict(rows.fields), rows.bad) for name in self.views}
        parse_views(
            [(config_of(view), copies[name], reseeded(context, "view", name)) for name, view in self.views.items()]
        )
        for name, own in copies.items():
            rows.fields[name] = own.fields[name]
            for field in config_of(self.views[name]).annotations:
                if field in own.fields:
                    rows.fields[f"{name}.{field}"] = own.fields[field]

    def _signature(self) -> object:
        return {name: transform_of(view).signature() for name, view in self.views.items()}

    def _describe_preprocessing(self, source: DataLayer) -> dict[str, Any]:
        return {name: transform_of(view).preprocessing(source)[name] for name, view in self.views.items()}
