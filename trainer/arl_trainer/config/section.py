"""What every section of the config is made of."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from arl_trainer.core.errors import suggest

LARGEST = 2**31 - 1
Count = Annotated[int, Field(ge=1, le=LARGEST)]
Whole = Annotated[int, Field(ge=0, le=LARGEST)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
# TOML has no null, so "none" turns a setting off.
Switchable = Annotated[float | None, BeforeValidator(lambda value: None if str(value).lower() == "none" else value)]


def comma_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def or_plugin(names: Sequence[str]) -> AfterValidator:
    """Allow one of these names, or the user's own function."""

    def check(value: str) -> str:
        if value not in names and ":" not in value:
            hint = f"{suggest(value, names)} Name your own as file.py:function"
            raise PydanticCustomError("unknown_name", "There is no such choice. {hint}", {"hint": hint})
        return value

    return AfterValidator(check)


def decay(step: int, steps: int) -> float:
    """Counted in steps, and not in shares of run.steps, so that extending a run changes nothing before."""
    return 1 - 0.9 * min(1, step / steps) if steps else 1.0


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _a_switch_is_not_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise PydanticCustomError("not_a_switch", "It is not a switch, so it cannot be true or false")
        return value
