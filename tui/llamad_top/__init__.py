"""The dashboard. It knows llamad only through llamad.control."""
