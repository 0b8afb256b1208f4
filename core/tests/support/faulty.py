"""The cpu platform with one method replaced, for the kit to catch."""

from engine.cpu import CpuPlatform


class FaultyPlatform(CpuPlatform):
    """A subclass names its sound classes in `roles`, and builds its worker from `classes`."""

    def __init__(self, role=None, method=None, fault=None):
        """`fault(sound, *arguments)` takes the place of that method of that role."""
        self.classes = dict(self.roles)
        if role:
            sound = getattr(self.roles[role], method)

            def faulty(part, *arguments):
                return fault(sound.__get__(part), *arguments)

            self.classes[role] = type("Faulty", (self.roles[role],), {method: faulty})
