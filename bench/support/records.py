"""An extraction job: five named fields from a sentence."""

import random
from typing import Any

_FIELDS = ["full_name", "age_in_years", "occupation", "city_of_residence", "employer"]
PERSON: dict[str, Any] = {
    "type": "object",
    "properties": {name: {"type": "integer" if "age" in name else "string"} for name in _FIELDS},
    "required": _FIELDS,
    "additionalProperties": False,
}
_CHOICES = [
    ["Ana", "Bo", "Chidi", "Dara", "Emil", "Farah", "Goro", "Hana", "Ivo", "Jun"],
    ["Silva", "Berg", "Okafor", "Novak", "Haddad", "Sato", "Moreau"],
    ["nurse", "pilot", "chemist", "baker", "translator", "surveyor"],
    ["Lima", "Oslo", "Accra", "Hanoi", "Quito", "Perth"],
    ["Northwind", "Contoso", "Fabrikam", "Acme"],
]


def extraction_messages(index: int) -> list[dict[str, str]]:
    rng = random.Random(index)
    first, last, job, city, firm = map(rng.choice, _CHOICES)
    text = f"{first} {last}, {rng.randint(20, 69)}, lives in {city} and is a {job} at {firm}."
    return [{"role": "user", "content": f"Extract the person as JSON: {text}"}]
