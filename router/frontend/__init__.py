"""The request pipeline that all protocols share."""
