from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('shop', '0004_orders'),
    ]

    operations = [
        migrations.AddField(
            model_name='order',
            name='sku',
            field=models.CharField(db_index=True, max_length=40, null=True),
        ),
    ]
